import logging
import os
import subprocess

import pytest

from squeezr_addons import __version__
from squeezr_addons.conversation import tool_results
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service import runtime, self_test
from squeezr_addons.service.runtime import Runtime, write_runtime
from squeezr_addons.store.store import Store
from tests.support.proxy import SQUEEZR


def test_service_commands_control_and_report_proxy(user_environment):
    assert user_environment.run_squeezr_json("status", expected_exit_code=3)["problems"] == []
    assert not user_environment.home.exists()
    user_environment.run_squeezr("start")
    status = user_environment.run_squeezr_json("status")
    status_result = subprocess.run(
        [SQUEEZR, "status"], env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True
    )
    assert status_result.returncode == 0
    assert b"typer" not in status_result.stderr
    assert b"is running" in status_result.stdout
    assert status["port"] == user_environment.port
    assert status["self_test"] == "passed"
    assert f"pid {status['pid']}" in user_environment.run_squeezr("start").output
    second_run = subprocess.run(
        [SQUEEZR, "run"], env=os.environ | {"SQUEEZR_PORT": "1"}, capture_output=True, text=True
    )
    assert second_run.returncode == 1
    assert f"running already on port {user_environment.port}" in second_run.stderr
    assert "has stopped" in user_environment.run_squeezr("stop").output
    assert "is listening on" in user_environment.run_squeezr("logs").output
    assert "is not running" in user_environment.run_squeezr("stop").output


def test_stop_ignores_process_with_reused_pid(user_environment):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other_process:
        write_runtime(
            user_environment.home, Runtime(other_process.pid, user_environment.port, None, __version__, started=1.0)
        )
        assert "is not running" in user_environment.run_squeezr("stop", "--force").output
    assert other_process.returncode == 0


def test_config_preserves_key_spelling_and_comments(user_environment):
    user_environment.write_files({".squeezr/squeezr.toml": b"# mine\r\n[Compression]\r\nKeep-Recent = 5 # why\r\n"})
    user_environment.run_squeezr("config", "compression.keep_recent", "7")
    user_environment.run_squeezr("config", "compression.skip_tools", '["Read"]')
    expected_config = b'# mine\r\n[Compression]\r\nKeep-Recent = 7 # why\r\nskip_tools = ["Read"]\r\n'
    assert (user_environment.home / "squeezr.toml").read_bytes() == expected_config
    assert user_environment.run_squeezr_json("config", "compression.keep_recent") == 7
    assert 'skip_tools = ["Read"]' in user_environment.run_squeezr("config").output
    with pytest.raises(SqueezrError, match="expected one of"):
        user_environment.run_squeezr("config", "compression.mode", "tiny")
    assert (user_environment.home / "squeezr.toml").read_bytes() == expected_config


def test_config_mode_replaces_earlier_override(user_environment):
    Store(user_environment.home).overrides.update_overrides(mode="critical")
    user_environment.run_squeezr("config", "compression.mode", "soft")
    assert user_environment.run_squeezr_json("status", expected_exit_code=3)["mode"] == "soft"


def test_log_is_read_across_rotated_files(home, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_LOG_BYTES", 200)
    monkeypatch.setattr(logging.root, "handlers", [])
    runtime.configure_file_logging(home, file_only=True)
    for number in range(100):
        logging.warning("line %d", number)
    assert len(list(home.iterdir())) == 4
    assert [line.split()[-1] for line in runtime.read_log_tail(home, 10)] == list(map(str, range(90, 100)))
    new_lines = runtime.follow_log(home)
    logging.warning("later")
    assert next(new_lines).endswith("later")
    logging.root.handlers[0].close()


def test_self_test_detects_broken_pipeline(monkeypatch):
    assert self_test.check_pipeline() == []
    monkeypatch.setattr(tool_results, "decide_rewrite", lambda *_: tool_results.RewriteDecision())
    assert "The pipeline is broken" in self_test.check_pipeline()[0]


def test_shell_completion_lists_subcommands():
    completion_variables = {"_SQUEEZR_COMPLETE": "complete_bash", "COMP_WORDS": "squeezr desktop st", "COMP_CWORD": "2"}
    assert subprocess.check_output([SQUEEZR], env=os.environ | completion_variables).split() == [
        b"start",
        b"stop",
        b"status",
    ]
