import threading

from squeezr_addons.service.runtime import find_running_proxy, get_control_token, is_port_free, read_runtime
from tests.support.proxy import CLAUDE_HEADERS, wait_until
from tests.support.upstream import MockResponse

REQUEST = {"model": "claude-sonnet-4-5", "messages": [{"role": "user", "content": "Hello"}], "stream": True}


def post_control_request(proxy, action, token=None):
    headers = {"authorization": f"Bearer {token or get_control_token(proxy.home)}", "connection": "close"}
    return proxy.http.post(f"/squeezr/control/{action}", headers=headers)


def stream_response_during(proxy, model, action):
    release_event = threading.Event()

    def iter_chunks():
        yield b": first\n\n"
        release_event.wait(60)
        yield b": last\n\n"

    model.script = lambda _: MockResponse(iter_chunks(), headers={"content-type": "text/event-stream"})
    with proxy.http.stream("POST", "/v1/messages", json=REQUEST, headers=CLAUDE_HEADERS) as response:
        action()
        release_event.set()
        return response.read()


def test_restart_and_stop_require_token_and_drain_streams(proxy, model, home):
    initial_runtime = wait_until(lambda: find_running_proxy(home))
    assert initial_runtime.pid == proxy.process.pid
    assert initial_runtime.port == proxy.port
    assert post_control_request(proxy, "stop", "wrong").status_code == 401
    assert (home / "token").stat().st_mode & 0o777 == 0o600

    initial_token = get_control_token(home)
    config = home / "squeezr.toml"
    config.write_text("[compression]\nmode = 'tiny'\n")
    rejected_response = post_control_request(proxy, "restart")
    assert rejected_response.status_code == 400
    assert "compression.mode" in rejected_response.json()["error"]
    config.unlink()

    assert (
        stream_response_during(proxy, model, lambda: post_control_request(proxy, "restart").raise_for_status())
        == b": first\n\n: last\n\n"
    )

    def has_restarted():
        runtime = find_running_proxy(home)
        return runtime and runtime.started > initial_runtime.started

    wait_until(has_restarted)
    assert find_running_proxy(home).pid == initial_runtime.pid
    assert post_control_request(proxy, "stop", initial_token).status_code == 401

    def stop_proxy():
        post_control_request(proxy, "stop").raise_for_status()
        wait_until(lambda: is_port_free(proxy.port))

    assert stream_response_during(proxy, model, stop_proxy) == b": first\n\n: last\n\n"
    assert proxy.process.wait(60) == 0
    assert read_runtime(home) is None
    assert "Traceback" not in proxy.log_path.read_text()
