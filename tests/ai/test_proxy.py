"""The AI override and the `ai` command, with the real proxy."""

import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from typer.testing import CliRunner

from squeezr_addons.cli.config_commands import ai_app
from tests.support.ai_samples import generate_log
from tests.support.chat import extract_original_id, make_tool
from tests.support.model import get_result_texts, is_extension_of, make_tool_call
from tests.support.proxy import wait_until


class Client:
    def __init__(self, proxy, model, first_prompt):
        self.proxy = proxy
        self.model = model
        self.messages = [{"role": "user", "content": first_prompt}]
        self._send_request()

    def send_tool_result(self, output):
        """Send `output` as a tool result, and return the text that the provider receives."""
        message_count = len(self.messages)
        result = {"type": "tool_result", "tool_use_id": self.messages[-1]["content"][-1]["id"], "content": output}
        self.messages.append({"role": "user", "content": [result]})
        self._send_request()
        return get_result_texts(
            next(
                request for request in reversed(self.model.requests) if self._is_own_request(request, message_count + 1)
            )
        )[-1]

    def _is_own_request(self, request, length):
        return request["messages"][0] == self.messages[0] and len(request["messages"]) == length

    def _send_request(self):
        response = self.proxy.post_request(
            {"model": "claude-opus-4-6", "tools": [make_tool("Bash")], "messages": self.messages}
        )
        assert response.status_code == 200, response.text
        self.messages.append({"role": "assistant", "content": response.json()["content"]})


def test_ai_override_persists_rewrites_and_does_not_block_other_conversations(proxy, model, backend):
    model.script = lambda _: [
        make_tool_call(f"toolu_{len(model.requests)}", "Bash", command=f"docker logs job {len(model.requests)}")
    ]
    config = f'[local]\nupstream_url = "{backend.url}"\n[ai]\ndeadline_seconds = 50\n[cache]\nenabled = false\n'
    (proxy.home / "squeezr.toml").write_text(f'{config}[compression]\nbackend = "local"\nmode = "aggressive"\n')
    logs = [generate_log(seed, 40)[0] for seed in range(4)]
    client = Client(proxy, model, "One.")
    assert client.send_tool_result(logs[0]) == logs[0]
    assert not backend.requests

    assert proxy.run_cli("ai", "--on").stdout.startswith("AI compression  on\n")
    rewrite = client.send_tool_result(logs[1])
    assert "a model passed over them" in rewrite
    assert proxy.run_cli("expand", extract_original_id(rewrite)).stdout == logs[1]

    previous_request = model.requests[-1]
    proxy.restart_process()
    release_event = threading.Event()
    backend.set_responses(lambda request: release_event.wait(60) and "[3]")
    with ThreadPoolExecutor() as pool:
        pending_result = pool.submit(client.send_tool_result, logs[2])
        wait_until(lambda: len(backend.requests) == 2)
        assert Client(proxy, model, "Two.").send_tool_result(logs[3]) == logs[3]
        assert not pending_result.done()
        release_event.set()
    assert "a model passed over them" in pending_result.result()
    assert is_extension_of(model.requests[-1], previous_request)
    assert not model.rejected_requests
    assert len(backend.requests) == 2


def test_request_path_does_not_import_ai_package():
    modules = "squeezr_addons.addons.compression, squeezr_addons.addons.routing"
    script = f"import sys, {modules}; print([name for name in sys.modules if name.startswith('squeezr_addons.ai')])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_key_file_is_private_and_removable(home):
    invoke_cli = CliRunner().invoke
    assert invoke_cli(ai_app, ["key", "Haiku"], input="\ufeffsk-ant-api03-dummy\r\n".encode()).exit_code == 0
    path = home / "ai-haiku.key"
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("sk-ant-api03-dummy", 0o600)
    assert "subscription" in str(invoke_cli(ai_app, ["key", "haiku"], input="sk-ant-oat01-dummy").exception)
    assert "without spaces" in str(invoke_cli(ai_app, ["key", "haiku"], input="export KEY=dummy").exception)
    assert "expected one of" in str(invoke_cli(ai_app, ["key", "../local"], input="dummy").exception)
    assert path.read_text() == "sk-ant-api03-dummy"
    assert invoke_cli(ai_app, ["key", "haiku", "--remove"]).exit_code == 0
    assert not path.exists()
