"""The intercepting proxy behind an upstream proxy and a corporate CA. Host names map to loopback TLS servers."""

import socket
import ssl
from contextlib import ExitStack

import httpx2
import pytest
from cryptography import x509
from mitmproxy import certs

from squeezr_addons.tls import authority
from tests.addons.test_other_apis import build_reread_conversation
from tests.addons.test_retry import INDEX_MARKER, build_long_request
from tests.support.compaction import EXPAND_TOOL
from tests.support.dialects import DIALECTS
from tests.support.model import make_error_response, make_text_block
from tests.support.provider import MockUpstreamProxy, Provider
from tests.support.proxy import Proxy, build_clean_environment
from tests.support.upstream import Upstream

RESPONSES = DIALECTS["responses"]


def create_tls_server(ca_home, host, handle_request):
    entry = certs.CertStore.from_store(authority.get_ca_directory(ca_home), "mitmproxy", 2048).get_cert(
        host, [x509.DNSName(host)]
    )
    leaf_path = ca_home / f"{host}.pem"
    leaf_path.write_bytes(entry.cert.to_pem())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(leaf_path, authority.get_key_path(ca_home))
    server = Upstream(handle_request)
    server._server.socket = context.wrap_socket(server._server.socket, server_side=True)
    return server


@pytest.fixture(scope="module")
def chained_proxy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chained")
    provider = Provider()
    issuers = {"api.openai.com": "company", "other.test": "company", "chatgpt.com": "unknown"}
    for issuer in set(issuers.values()):
        authority.ensure_ca(directory / issuer, issuers)
    with ExitStack() as stack:
        servers = {
            host: stack.enter_context(create_tls_server(directory / issuer, host, provider.handle_request))
            for host, issuer in issuers.items()
        }
        upstream_proxy = stack.enter_context(
            MockUpstreamProxy({host: httpx2.URL(server.url).port for host, server in servers.items()})
        )
        variables = {
            "HTTPS_PROXY": upstream_proxy.url.replace("//", "//me:p%40ss@"),
            "NODE_EXTRA_CA_CERTS": str(authority.get_certificate_path(directory / "company")),
            "SQUEEZR_LOCAL_UPSTREAM": stack.enter_context(Upstream(provider.handle_request)).url,
        }
        proxy = stack.enter_context(Proxy(directory / "home", **variables))
        proxy.servers = servers
        proxy.upstream_proxy = upstream_proxy
        proxy.provider = provider
        proxy.directory = directory
        proxy.intercepting_url = f"http://127.0.0.1:{proxy.environment['SQUEEZR_MITM_PORT']}"
        yield proxy


def create_client(chained_proxy, ca_name):
    context = ssl.create_default_context(cafile=authority.get_certificate_path(chained_proxy.directory / ca_name))
    return httpx2.Client(
        proxy=chained_proxy.intercepting_url, verify=context, headers=RESPONSES.headers, trust_env=False, timeout=60
    )


def test_intercepted_host_is_compressed_and_never_receives_the_proxy_password(chained_proxy):
    with create_client(chained_proxy, "home") as http:
        for messages in build_reread_conversation():
            response = http.post("https://api.openai.com/v1/responses", json=RESPONSES.build_request(messages))
            assert response.status_code == 200
    assert RESPONSES.get_results(chained_proxy.provider.requests[-1])[1].startswith("[squeezr: ")
    headers = chained_proxy.servers["api.openai.com"].requests[-1].headers
    assert headers["authorization"] == "Bearer sk-dummy"
    assert "proxy-authorization" not in headers
    assert "Basic bWU6cEBzcw==" in chained_proxy.upstream_proxy.request_heads[-1]


def test_retry_has_the_same_upstream_proxy_and_trust(chained_proxy, monkeypatch):
    def reject_compaction(_, request):
        return make_error_response(400, "no") if INDEX_MARKER in str(request) else [make_text_block("Done.")]

    monkeypatch.setattr(chained_proxy.provider, "script", reject_compaction)
    head_count = len(chained_proxy.upstream_proxy.request_heads)
    request = RESPONSES.build_request(build_long_request()["messages"], ("Bash", EXPAND_TOOL))
    with create_client(chained_proxy, "home") as http:
        assert http.post("https://api.openai.com/v1/responses", json=request).status_code == 200
    rejected, retried = chained_proxy.servers["api.openai.com"].requests[-2:]
    assert INDEX_MARKER in rejected.body.decode()
    assert retried.json == request
    assert "proxy-authorization" not in retried.headers
    heads = chained_proxy.upstream_proxy.request_heads[head_count:]
    assert ["Basic bWU6cEBzcw==" in head for head in heads] == [True, True]


def test_non_model_request_to_an_intercepted_host_is_unchanged(chained_proxy):
    with create_client(chained_proxy, "home") as http:
        assert http.post("https://api.openai.com/v1/files", content=b"\0" * 100_000).status_code == 404
    assert chained_proxy.servers["api.openai.com"].requests[-1].body == b"\0" * 100_000


def test_other_hosts_are_tunnelled_unchanged(chained_proxy):
    with create_client(chained_proxy, "company") as http:
        for messages in build_reread_conversation():
            request = RESPONSES.build_request(messages)
            http.post("https://other.test/v1/responses", json=request)
    assert chained_proxy.servers["other.test"].requests[-1].json == request
    assert chained_proxy.upstream_proxy.request_heads[-1].startswith("CONNECT other.test:443")
    assert "Basic " in chained_proxy.upstream_proxy.request_heads[-1]


def test_upstream_with_an_untrusted_certificate_receives_no_request(chained_proxy):
    with create_client(chained_proxy, "home") as http:
        response = http.post("https://chatgpt.com/backend-api/codex/responses", json={"input": "Hello"})
    assert response.status_code == 502
    assert "verify failed" in response.text
    assert not chained_proxy.servers["chatgpt.com"].requests


def test_base_url_listener_uses_the_upstream_proxy_except_for_loopback(chained_proxy):
    head_count = len(chained_proxy.upstream_proxy.request_heads)
    for key in ("sk-proj-dummy", "ollama"):
        response = chained_proxy.http.post(
            "/v1/responses", json={"input": "Hi"}, headers={"authorization": f"Bearer {key}"}
        )
        assert response.status_code == 200
    assert [head.split()[1] for head in chained_proxy.upstream_proxy.request_heads[head_count:]] == [
        "api.openai.com:443"
    ]


def test_intercepting_port_rejects_control_paths(chained_proxy):
    assert httpx2.get(f"{chained_proxy.intercepting_url}/squeezr/health", trust_env=False).status_code == 403


def test_base_url_is_reachable_through_the_intercepting_port(shared_proxy):
    intercepting_url = f"http://127.0.0.1:{shared_proxy.environment['SQUEEZR_MITM_PORT']}"
    assert (
        httpx2.get(f"{shared_proxy.url}/squeezr/health", proxy=intercepting_url, trust_env=False).json()["service"]
        == "squeezr"
    )


def test_intercepting_port_in_use_is_reported(home):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = Proxy(home).run_cli("run", env=build_clean_environment(home, SQUEEZR_MITM_PORT=str(port)))
    assert result.returncode == 1
    assert f"port {port} is held by" in result.stderr
    assert "SQUEEZR_MITM_PORT" in result.stderr
