import json

import pytest
from mitmproxy.net import encoding as content_encoding

from squeezr_addons.service.runtime import get_control_token
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import Route
from tests.support.dialects import make_json_response
from tests.support.proxy import CLAUDE_HEADERS
from tests.support.records import build_read_request

ENCODINGS = ["identity", "gzip", "zstd"]


def send_project_request(proxy, project, route=None, encoding="identity"):
    """Send a compressible request that states `project`, and return True if it was forwarded unchanged."""
    request = build_read_request(project.name) | {"system": f"Primary working directory: {project}\n"}
    body = content_encoding.encode(json.dumps(request).encode(), encoding)
    prefix = f"/r/{Store(proxy.home).routes.add_route(route).id}" if route else ""
    proxy.http.post(f"{prefix}/v1/messages", content=body, headers=CLAUDE_HEADERS | {"content-encoding": encoding})
    return proxy.upstream.requests[-1].body == body


@pytest.fixture
def project_proxy(shared_proxy):
    shared_proxy.upstream.handle_request = lambda _: make_json_response({"type": "message", "content": []})
    return shared_proxy


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("route", [None, Route(client="Claude Code")], ids=["no route", "setup route"])
@pytest.mark.parametrize("is_disabled", [True, False])
def test_project_disabled_setting_applies(project_proxy, tmp_path, encoding, route, is_disabled):
    (tmp_path / ".squeezr.toml").write_text(f"[compression]\ndisabled = {str(is_disabled).lower()}")
    assert send_project_request(project_proxy, tmp_path, route, encoding) == is_disabled


@pytest.mark.parametrize("is_launch", [True, False])
def test_invalid_project_file_is_reported_and_request_is_unchanged(project_proxy, tmp_path, is_launch):
    project_file = tmp_path / ".squeezr.toml"
    project_file.write_text("[compression]\ntreshold = 5")
    route = Route(client="Claude Code", project=str(tmp_path) if is_launch else None)
    assert send_project_request(project_proxy, tmp_path, route)

    expected_error = f"{project_file}: unknown key compression.treshold"
    headers = {"authorization": f"Bearer {get_control_token(project_proxy.home)}"}
    assert expected_error in project_proxy.http.get("/squeezr/config", headers=headers).text
    assert str(tmp_path) not in project_proxy.http.get("/squeezr/config").text
    assert expected_error in project_proxy.run_cli("status", cwd=tmp_path).stderr
    project_file.unlink()
    assert project_proxy.http.get("/squeezr/config").json()["problems"] == []
