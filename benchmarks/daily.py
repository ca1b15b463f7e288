"""The latency that the hook adds to a tool call, and the run time of `squeezr status`."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from squeezr_addons.service.runtime import find_running_proxy
from tests.support.proxy import BIN, SQUEEZR, Proxy, wait_until

RUN_COUNT = 21


def encode_event(line_count, run_index):
    """Return a hook event with `line_count` lines. The text depends on `run_index`, so that no cache is hit."""
    output = "\n".join(
        f"tests/test_{run_index}.py::test_case_{n} PASSED [{n * 100 // line_count:3}%]" for n in range(line_count)
    )
    response = {"stdout": f"{output}\n===== {line_count} passed in 1.2s =====", "stderr": ""}
    return json.dumps({"tool_name": "Bash", "tool_input": {"command": "pytest"}, "tool_response": response}).encode()


def get_child_cpu_seconds():
    return os.times().children_user + os.times().children_system


def measure_command(name, command, proxy, line_count=0, run_count=RUN_COUNT):
    durations_ms = []
    initial_cpu_seconds = get_child_cpu_seconds()
    for run_index in range(run_count):
        data = encode_event(line_count, run_index) if line_count else b""
        start_time = time.perf_counter()
        result = subprocess.run(command, input=data, env=proxy.environment, capture_output=True, check=True)
        durations_ms.append(1000 * (time.perf_counter() - start_time))
        assert result.stdout or line_count < 100, "the hook did not shorten the output"
    cpu_ms = 1000 * (get_child_cpu_seconds() - initial_cpu_seconds) / run_count
    median_ms = statistics.median(durations_ms)
    print(f"{name:<36} median {median_ms:4.0f} ms, min {min(durations_ms):4.0f} ms, own CPU {cpu_ms:4.0f} ms")


def is_self_test_finished(home):
    runtime = find_running_proxy(home)
    return runtime is not None and runtime.problems is not None


def main():
    with tempfile.TemporaryDirectory() as temp_directory:
        home = Path(temp_directory, "home")
        hook_command = [BIN / "squeezr-hook", "claude", home]
        with Proxy(home) as proxy:
            wait_until(lambda: is_self_test_finished(home))
            measure_command("Python alone", [BIN / "python", "-c", "pass"], proxy)
            for line_count in (1, 100, 600):
                measure_command(
                    f"hook, proxy up, {len(encode_event(line_count, 0)):,} bytes", hook_command, proxy, line_count
                )
            measure_command("squeezr status", [SQUEEZR, "status"], proxy)
            (home / "squeezr.toml").write_text('[compression]\nmode = "normal"\n')
            measure_command("squeezr status, with a config file", [SQUEEZR, "status"], proxy)
        measure_command(f"hook, proxy down, {len(encode_event(100, 0)):,} bytes", hook_command, proxy, 100, run_count=5)


if __name__ == "__main__":
    main()
