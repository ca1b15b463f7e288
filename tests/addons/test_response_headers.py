import pytest

from tests.support.upstream import MockResponse

RATE_LIMIT_HEADERS = {
    "anthropic-ratelimit-unified-5h-utilization": "0.42",
    "x-ratelimit-remaining-tokens": "9000",
    "x-codex-primary-used-percent": "12",
    "request-id": "req_1",
    "x-should-retry": "false",
}


@pytest.mark.parametrize("status", [200, 429])
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/chat/completions"])
def test_rate_limit_headers_reach_the_client(shared_proxy, path, status):
    shared_proxy.upstream.handle_request = lambda _: MockResponse(
        [b"data: {}\n\n"], status, RATE_LIMIT_HEADERS | {"content-type": "text/event-stream"}
    )
    request = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi."}]}
    response = shared_proxy.http.post(path, json=request, headers={"authorization": "Bearer dummy"})
    assert response.status_code == status
    assert RATE_LIMIT_HEADERS.items() <= dict(response.headers).items()
