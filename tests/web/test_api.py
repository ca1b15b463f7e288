"""The control API, through a real proxy."""

import asyncio
import http.client
import json
import re
import time
from contextlib import closing

import httpx2
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from squeezr_addons.accounting.models import Origin
from squeezr_addons.addons.compression import NATIVE_COMPACTION_BETA
from squeezr_addons.service import updates
from squeezr_addons.service.runtime import get_control_token
from squeezr_addons.services import Services
from squeezr_addons.web import reports, usage_endpoints
from squeezr_addons.web.app import ROUTES, build_app
from tests.support.chat import make_tool
from tests.support.proxy import wait_until
from tests.support.records import IDLE_MISS, build_read_request, build_record, extend_read_request

POST_PATHS = [route.path for route in ROUTES if "POST" in (route.methods or ())]
PUBLIC_ROUTES = [route for route in ROUTES if route not in usage_endpoints.ROUTES]
PUBLIC_PATHS = [route.path.replace("{id}", "1") for route in PUBLIC_ROUTES if "GET" in (route.methods or ())]
PUBLIC_PATHS = [path for path in PUBLIC_PATHS if not path.endswith(("/", "}", "events")) and "requests" not in path] + [
    "/squeezr/health"
]


def get_json(proxy, path):
    return proxy.http.get(f"/squeezr/{path}", headers=proxy.auth_headers).raise_for_status().json()


def post_json(proxy, path, body=None):
    return proxy.http.post(f"/squeezr/{path}", json=body, headers=proxy.auth_headers).raise_for_status().json()


def send_model_request(proxy, request, **headers):
    """Send `request` through the proxy, wait until it is recorded, and return what the upstream received."""
    previous_count = get_json(proxy, "stats")["all_time"]["requests"]
    proxy.post_request(request, **headers).raise_for_status()
    wait_until(lambda: get_json(proxy, "stats")["all_time"]["requests"] > previous_count)
    return proxy.upstream.requests[-1]


def test_post_endpoints_require_token(proxy):
    before = get_json(proxy, "config")
    for path in POST_PATHS:
        for headers in ({}, {"authorization": "Bearer wrong"}, {"cookie": f"token={proxy.token}"}):
            assert proxy.http.post(path, json={}, headers=headers).status_code == 401, path
    assert len(POST_PATHS) >= 7
    assert get_json(proxy, "config") == before


def test_conversation_text_requires_token_and_public_endpoints_omit_it(proxy):
    send_model_request(proxy, build_read_request("launch_code = 'tangerine'"))
    record = build_record(time.time())
    proxy.usage_store.add_record(record)
    record.origin = Origin("claude-code", "/home/someone/shop", "secret-route")
    proxy.usage_store.add_record(record)
    for path in ("requests", "requests/1", "requests/1/changes", "requests/1/carried"):
        assert proxy.http.get(f"/squeezr/{path}").status_code == 401
    public_stats = proxy.http.get("/squeezr/stats").json()
    assert public_stats["latest"] is None
    assert public_stats["last_request"] is None
    for path in PUBLIC_PATHS:
        assert not re.search(
            f"tangerine|someone|secret-route|sk-ant|{proxy.token}", proxy.http.get(path).raise_for_status().text
        )
    (change,) = get_json(proxy, "requests/1/changes")["changes"]
    assert change["received"].startswith("1\tlaunch_code = 'tangerine'\n2\t")
    assert "\nlaunch_code" in change["sent"]
    assert change["tool"] == "Read"
    assert list(change["saved"]) == ["line numbers"]
    assert change["cut"] is False


def test_project_and_tool_names_are_redacted_without_token(proxy):
    record = build_record(time.time(), name="mcp__takeover__plan")
    record.model = "project"
    record.origin = Origin("claude-code", "/home/someone/takeover")
    proxy.usage_store.add_record(record)

    def read_first_stats_event(headers):
        with proxy.http.stream("GET", "/squeezr/events", headers=headers) as response:
            return next(line for line in response.iter_lines() if "all_time" in line)

    for headers in ({}, {"authorization": "Bearer wrong"}):
        texts = [proxy.http.get(path, headers=headers).raise_for_status().text for path in PUBLIC_PATHS]
        assert "takeover" not in "".join([*texts, read_first_stats_event(headers)])
    public = proxy.http.get("/squeezr/stats").json()["today"]
    authorized = get_json(proxy, "stats")["today"]
    assert public == authorized | {"by_project": None, "by_tool": None}
    assert public["by_model"]["project"]["requests"] == 1
    assert list(authorized["by_project"]) == ["takeover"]
    assert "takeover" in read_first_stats_event(proxy.auth_headers)


def test_carried_changes_exclude_blocks_of_other_forks(proxy):
    first = build_read_request("first")
    second = extend_read_request(first, "second")
    for request in (first, second, extend_read_request(first, "fork"), extend_read_request(second, "third")):
        send_model_request(proxy, request)

    def get_first_words(path):
        return [change["received"].split()[1] for change in get_json(proxy, f"requests/{path}")["changes"]]

    assert [get_first_words(f"{record_id}/carried") for record_id in (1, 2, 3, 4)] == [
        [],
        ["first"],
        ["first"],
        ["second", "first"],
    ]
    assert get_first_words("4/changes") == ["third"]
    assert get_first_words("4/carried?skip=1") == ["first"]
    assert get_json(proxy, "requests/4/carried?skip=1")["total"] == 2


def test_filtered_tool_is_reported_with_empty_sent_text(proxy):
    (proxy.home / "squeezr.toml").write_text("[compression]\nmcp_block_servers = ['shop']\n")
    tools = [make_tool("Read"), make_tool("mcp__shop__buy", "Buys things.")]
    send_model_request(
        proxy, {"model": "claude-sonnet-4-6", "tools": tools, "messages": [{"role": "user", "content": "Hello"}]}
    )
    removed = next(
        change for change in get_json(proxy, "requests/1/changes")["changes"] if "mcp filter" in change["saved"]
    )
    assert removed["received"] == "Buys things."
    assert removed["sent"] == ""


def test_long_block_is_truncated_and_flagged(proxy, monkeypatch):
    send_model_request(proxy, build_read_request())
    monkeypatch.setattr(reports, "MAX_TEXT_CHARS", 100)
    (change,) = reports.build_changes_report(proxy.store, 1)
    assert len(change["received"]) == 100
    assert len(change["sent"]) == 100
    assert change["cut"] is True


@pytest.mark.parametrize(
    "foreign_headers", [{"host": "evil.test"}, {"origin": "https://evil.test"}, {"origin": "null"}]
)
def test_foreign_host_or_origin_is_rejected_on_both_ports(proxy, foreign_headers):
    mitm_port = int(proxy.environment["SQUEEZR_MITM_PORT"])
    headers = proxy.auth_headers | foreign_headers

    def iter_statuses(method, path):
        direct, relayed, tunnelled = (
            http.client.HTTPConnection("127.0.0.1", port, timeout=60) for port in (proxy.port, mitm_port, mitm_port)
        )
        tunnelled.set_tunnel("127.0.0.1", proxy.port)
        for connection, target in ((direct, path), (relayed, proxy.url + path), (tunnelled, path)):
            with closing(connection):
                connection.request(method, target, headers=headers)
                yield connection.getresponse().status

    for path in ("dashboard", "health", "stats", "events", "requests/1/changes"):
        assert list(iter_statuses("GET", f"/squeezr/{path}")) == [403] * 3, path
    assert list(iter_statuses("POST", "/squeezr/bypass")) == [403] * 3
    assert get_json(proxy, "bypass") == {"enabled": False}


def test_mitm_port_gives_no_access_to_control_api(proxy):
    mitm_url = f"http://127.0.0.1:{proxy.environment['SQUEEZR_MITM_PORT']}"
    get_json(proxy, "config")
    listening_ports = {
        connection.laddr.port
        for connection in psutil.Process(proxy.process.pid).net_connections()
        if connection.status == "LISTEN"
    }
    (internal_port,) = listening_ports - {proxy.port, httpx2.URL(mitm_url).port}
    with httpx2.Client(proxy=mitm_url, trust_env=False, timeout=60) as relay:
        assert relay.post(f"{proxy.url}/squeezr/bypass").status_code == 401
        for path in ("health", "stats"):
            assert proxy.http.get(f"{mitm_url}/squeezr/{path}").status_code in (400, 403)
            assert relay.get(f"{mitm_url}/squeezr/{path}").status_code == 403
            assert relay.get(f"http://127.0.0.1:{internal_port}/squeezr/{path}").status_code == 403
            assert relay.get(f"{proxy.upstream.url}/squeezr/{path}").json()["error"]["message"] == "no such path"


@pytest.mark.parametrize("name", ["bypass", "ai-compression", "native-compact"])
def test_flag_defaults_to_off_and_can_be_set_or_toggled(proxy, name):
    responses = [
        get_json(proxy, name),
        post_json(proxy, name),
        post_json(proxy, name, {"enabled": True}),
        post_json(proxy, name, {}),
    ]
    assert [response["enabled"] for response in responses] == [False, True, True, False]


def test_mode_and_bypass_apply_to_next_request(proxy):
    assert post_json(proxy, "config", {"mode": "lossless", "bypass": True})["paused"] == "bypass"
    request = build_read_request()
    assert send_model_request(proxy, request).json == request
    assert proxy.store.overrides.get_overrides().mode == "lossless"
    assert post_json(proxy, "config", {"mode": None, "bypass": False})["mode"] == "normal"
    assert b"@@ line" in send_model_request(proxy, build_read_request()).body


def test_native_compact_adds_beta_once_and_skips_subscriptions(proxy):
    def get_sent_betas(**headers):
        return send_model_request(proxy, build_read_request(), **headers).headers.get("anthropic-beta")

    assert get_sent_betas() is None
    post_json(proxy, "native-compact")
    assert get_sent_betas() == get_sent_betas(**{"anthropic-beta": NATIVE_COMPACTION_BETA}) == NATIVE_COMPACTION_BETA
    assert get_sent_betas(**{"anthropic-beta": "other"}) == f"other,{NATIVE_COMPACTION_BETA}"
    subscription = {"x-api-key": "sk-ant-oat01-dummy"}
    assert get_sent_betas(**subscription) is None
    (proxy.home / "squeezr.toml").write_text("[compression]\nedit_subscription_requests = true\n")
    assert get_sent_betas(**subscription) == NATIVE_COMPACTION_BETA


@pytest.mark.parametrize(
    ("path", "body", "status", "expected_error"),
    [
        ("bypass", b'{"enabled": "false"}', 400, "enabled"),
        ("bypass", b'{"enable": false}', 400, "enable"),
        ("bypass", b"off", 400, "JSON"),
        ("bypass", b"\xff", 400, "utf-8"),
        ("bypass", b" " * 5000, 413, "limit"),
        ("config", b'{"bypass": true, "mode": "tiny"}', 400, "mode"),
        ("history?span=year", None, 400, "span"),
        ("history?span=day&back=-1", None, 400, "back"),
        ("history?span=month&back=99999999", None, 400, "back"),
        ("requests?limit=100000", None, 400, "limit"),
        (f"requests?before={'9' * 30}", None, 400, "before"),
        (f"requests/{'9' * 5000}", None, 404, "no such request"),
        ("requests/1/carried?skip=-1", None, 400, "skip"),
        ("requests/x/changes", None, 404, "no such request"),
        ("static/..%2Fapp.py", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_input_is_reported_and_changes_nothing(proxy, path, body, status, expected_error):
    before = get_json(proxy, "config")
    response = proxy.http.request(
        "POST" if body else "GET", f"/squeezr/{path}", content=body, headers=proxy.auth_headers
    )
    assert response.status_code == status
    assert expected_error in response.json()["error"]
    assert get_json(proxy, "config") == before


def test_history_and_requests_are_paginated(proxy):
    for days, saved in ((40, 1000), (1, 200), (0, 30)):
        proxy.usage_store.add_record(build_record(time.time() - days * 86_400, saved, is_first_call=True))
    assert get_json(proxy, "stats")["today"]["totals"]["tokens_saved"] == 30
    assert get_json(proxy, "history?span=day&back=1")["totals"]["tokens_saved"] == 200
    all_time = get_json(proxy, "history")
    assert all_time["totals"]["tokens_saved"] == sum(point["tokens_saved"] for point in all_time["series"]) == 1230
    assert all_time["totals"]["conversations"] == 3
    assert get_json(proxy, "history?span=month&back=10000")["totals"]["requests"] == 0
    assert [record["id"] for record in get_json(proxy, "requests?limit=1&before=3")["requests"]] == [2]


def test_event_stream_reports_writes_of_other_processes(proxy):
    with proxy.http.stream("GET", "/squeezr/events", headers=proxy.auth_headers) as response:
        events = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))
        assert (next(events)["bypass"], next(events)["latest"]) == (False, [])
        proxy.usage_store.add_record(build_record(time.time()))
        assert next(events)["today"]["totals"]["net_usd"] == 0.5
        proxy.usage_store.set_project_name("/projects/claude-sonnet-4-6", "Shop")
        assert list(next(events)["today"]["by_project"]) == ["Shop"]
        proxy.store.overrides.update_overrides(bypass=True)
        assert next(events)["bypass"] is True


def test_client_disconnect_closes_internal_stream_connection(proxy):
    def list_connections():
        return {
            connection.laddr + connection.raddr for connection in psutil.Process(proxy.process.pid).net_connections()
        }

    get_json(proxy, "config")
    before = list_connections()
    with httpx2.stream("GET", f"{proxy.url}/squeezr/events", trust_env=False, timeout=60) as response:
        lines = response.iter_lines()
        next(lines)
        assert list_connections() - before
    wait_until(lambda: list_connections() <= before)


def test_update_check_queries_package_origin(home, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[project]\nversion = '99'\n")
    origin = updates.PackageOrigin("pip", {"url": tmp_path.as_uri(), "dir_info": {}})
    monkeypatch.setattr(updates, "get_package_origin", lambda: origin)
    transport = httpx2.ASGITransport(build_app(Services(home), lifecycle=None))
    client = httpx2.AsyncClient(transport=transport, headers={"authorization": f"Bearer {get_control_token(home)}"})
    update_status = asyncio.run(client.post("http://localhost/squeezr/control/check-update")).json()
    assert update_status["available"] is True
    assert update_status["source"] == str(tmp_path)


def test_metrics_escape_any_model_name(proxy):
    proxy.usage_store.add_record(build_record(time.time(), name='a"\n\\b\ud800', miss=IDLE_MISS))
    families = text_string_to_metric_families(proxy.http.get("/squeezr/metrics").text)
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert samples["squeezr_requests_total", 'a"\n\\b\\ud800'] == 1
    assert samples["squeezr_saved_tokens", "pointers"] == 25_000
    assert samples["squeezr_cache_misses_total", "idle expiry"] == 1
    assert samples["squeezr_net_usd",] == 0.5
    assert samples["squeezr_switch", "bypass"] == 0
    assert get_json(proxy, "stats")["last_request"]["model"] == 'a"\n\\b\ud800'


def test_dashboard_has_strict_csp_and_serves_its_assets(proxy):
    page = proxy.http.get("/squeezr/", follow_redirects=True)
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    for path in re.findall(r'(?:src|href)="([^#"]+)"', page.text):
        assert path.startswith("/squeezr/static/")
        assert proxy.http.get(path).status_code == 200


def test_dashboard_command_keeps_token_out_of_browser_arguments(proxy):
    url_with_token = f"{proxy.url}/squeezr/dashboard#token={proxy.token}"
    result = proxy.run_cli("dashboard", env=proxy.environment | {"BROWSER": "echo %s"})
    redirect_path = proxy.home / "dashboard.html"
    assert redirect_path.as_uri() in result.stdout
    assert proxy.token not in result.stdout
    assert url_with_token in redirect_path.read_text()
    assert redirect_path.stat().st_mode & 0o777 == 0o600
    assert proxy.run_cli("dashboard", "--print").stdout == f"{url_with_token}\n"
