"""Squeezr installs and runs outside its checkout."""

import os
import subprocess
import sys
import time

import pytest

from tests.support.compaction import CompactingChat, get_indexes
from tests.support.proxy import Proxy
from tests.support.tools import ROOT, install_from_conda

pytestmark = pytest.mark.real_client

QUICK_TEST_PATHS = ["accounting", "compression/lossy", "config", "conversation", "edits", "protocols"]
QUICK_TEST_PATHS += ["replay", "test_mcp_server.py", "web/test_api.py"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_runs_proxy_and_cli(tmp_path, monkeypatch, home, model, upstream, origin):
    def run_uv(*arguments):
        subprocess.run([ROOT / "scripts/uv", "--quiet", *arguments], check=True, cwd=tmp_path)

    if origin == "wheel":
        run_uv("build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    run_uv("venv", "--python", sys.executable, "venv")
    run_uv("pip", "install", "--python", "venv", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    squeezr = tmp_path / "venv/bin/squeezr"

    # The cache of this conversation has expired, so its next request is compacted, with Zest's weights.
    chat = CompactingChat(home)
    chat.clock.now = time.time() - 2 * 3600
    chat.add_reads(20)
    chat.add_user_turn()
    (home / "squeezr.toml").write_text('[compaction]\nretention = "zest"\n')
    with Proxy(home, [squeezr, "run"], SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url) as proxy:
        assert proxy.post_request(chat.build_request()).status_code == 200
    assert get_indexes(model.requests[-1])

    assert b"98 more times" in subprocess.check_output([squeezr, "compress"], input=b"the same line again\n" * 99)
    assert b"$" in subprocess.check_output([squeezr, "replay", "--sample"])


@pytest.mark.parametrize("version", ["3.12", "3.14"])
def test_quick_tests_pass_on_oldest_and_newest_python(tmp_path, version):
    """Run only the quick tests of each package, since the whole suite runs on 3.13."""
    python = install_from_conda(f"python={version}") / "python"
    sync_command = [ROOT / "scripts/uv", "--quiet", "sync", "--frozen", "--python", python]
    subprocess.run(
        sync_command, check=True, cwd=ROOT, env=os.environ | {"UV_PROJECT_ENVIRONMENT": str(tmp_path / "venv")}
    )
    pytest_command = [
        tmp_path / "venv/bin/python",
        "-m",
        "pytest",
        "-qx",
        f"--basetemp={tmp_path / 'tests'}",
        *QUICK_TEST_PATHS,
    ]
    result = subprocess.run(pytest_command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
