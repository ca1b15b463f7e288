"""Setup and uninstall with state left by an earlier setup, a fault or the user."""

import os
import shutil
import sys

from squeezr_addons.ai.backends import get_key_path
from squeezr_addons.edits.journal import Journal
from squeezr_addons.edits.operations import AddTextBlock
from squeezr_addons.setup import installer
from squeezr_addons.store.store import STORE_FILE
from tests.support.proxy import find_free_port


def corrupt_store(user_environment):
    user_environment.run_squeezr("bypass", "--on")
    for path in user_environment.home.glob(f"{STORE_FILE}*"):
        path.unlink()
    (user_environment.home / STORE_FILE).write_bytes(b"\xff" * 4096)


def test_corrupt_store_is_reported_until_purge(user_environment):
    corrupt_store(user_environment)
    assert "squeezr.damaged-" in user_environment.run_squeezr_json("status", expected_exit_code=3)["problems"][0]
    assert "squeezr.damaged-" in user_environment.run_squeezr_json("doctor", expected_exit_code=1)["home"][0]
    user_environment.run_squeezr("purge", "--yes")
    assert not list(user_environment.home.glob("*damaged*"))
    assert not any(user_environment.run_squeezr_json("doctor").values())


def test_uninstall_deletes_only_squeezr_files(user_environment):
    corrupt_store(user_environment)
    user_environment.run_squeezr("status", expected_exit_code=3)
    user_environment.run_squeezr("ca", "install")
    squeezr_files = [
        get_key_path("haiku", user_environment.home).name,
        "runtime.json.41.tmp",
        "approvals/7.asked",
        "launches/41",
    ]
    user_files = {"squeezr.db.backup", "squeezr.log.md", "mitmproxy/addon.py", "notes.41.tmp"}
    user_environment.write_files({f".squeezr/{name}": b"x" for name in (*squeezr_files, *user_files)})
    user_environment.run_squeezr("uninstall", "--yes")
    assert {
        path.relative_to(user_environment.home).as_posix() for path in user_environment.home.rglob("*")
    } == user_files | {"mitmproxy"}


def test_uninstall_keeps_user_edits_and_removes_proxy_variables(user_environment, no_proxy_process):
    user_environment.install_clients()
    user_environment.run_squeezr("setup", "--yes")
    user_environment.run_squeezr("init", "--yes", "--only", "kiro")
    variables_path = user_environment.user_directory / ".config/environment.d/90-squeezr.conf"
    rules_path = user_environment.project / ".kiro/steering/squeezr.md"
    for path in (variables_path, rules_path):
        path.write_text(path.read_text() + "MINE=1\n")
    assert "steering/squeezr.md stays" in user_environment.run_squeezr("uninstall", "--yes").output
    assert variables_path.read_text() == "MINE=1\n"
    assert rules_path.read_text().endswith("MINE=1\n")


def test_setup_reports_block_from_deleted_home(user_environment, no_proxy_process):
    user_environment.install_clients()
    user_environment.run_squeezr("setup", "--yes")
    shutil.rmtree(user_environment.home)
    assert (
        ".bashrc is left as it is: holds a block of another"
        in user_environment.run_squeezr("setup", "--yes", expected_exit_code=1).output
    )


def test_dry_run_lists_replacement_block(user_environment, no_proxy_process, monkeypatch):
    user_environment.install_clients()
    user_environment.run_squeezr("setup", "--yes")
    port = str(find_free_port())
    monkeypatch.setenv("SQUEEZR_PORT", port)
    assert (
        f"export SQUEEZR_PORT={port}"
        in user_environment.run_squeezr("setup", "--dry-run").output.partition("To do:")[2]
    )


def test_concurrently_saved_file_is_not_overwritten(home, tmp_path, monkeypatch):
    path = tmp_path / "profile"
    journal = Journal(home)
    monkeypatch.setattr(journal, "_write_file", lambda: path.exists() or path.write_text("theirs\n"))
    journal.sync_edits("setup", [AddTextBlock(str(path), "squeezr", ("ours",))])
    assert path.read_text() == "theirs\n"
    assert "has just changed it" in journal.errors[0]


def test_service_reloads_after_move_to_path_with_special_characters(user_environment, monkeypatch):
    user_environment.install_clients()
    home = user_environment.user_directory / 'o\'b "x" $y 5%'
    monkeypatch.setenv("SQUEEZR_HOME", str(home))
    user_environment.home = home
    with monkeypatch.context() as patch:
        patch.setattr(installer.control, "start_proxy", lambda *_, **__: None)
        user_environment.run_squeezr("setup", "--yes")
    moved_prefix = user_environment.user_directory / "o'brien $5"
    moved_prefix.symlink_to(sys.prefix)
    monkeypatch.setattr(sys, "executable", os.fspath(moved_prefix / "bin" / "python"))
    assert "The proxy answers" in user_environment.run_squeezr("setup", "--yes").output
    service_actions = [call[2] for call in user_environment.read_system_calls() if call[2] in ("enable", "disable")]
    assert service_actions == ["enable", "disable", "enable"]
    assert user_environment.run_in_shell("echo $SQUEEZR_HOME") == str(home)
