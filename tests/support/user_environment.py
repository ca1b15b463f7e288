"""A temporary user directory with existing settings files, and fake system programs on PATH."""

import codecs
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from squeezr_addons.cli.main import app
from squeezr_addons.service import control
from squeezr_addons.service.listener import SOCKET_FILE_PATTERN
from tests.support.proxy import build_clean_environment

SYSTEM_PROGRAMS = (
    "systemctl",
    "launchctl",
    "schtasks",
    "setx",
    "reg",
    "sudo",
    "security",
    "certutil",
    "trust",
    "cloudflared",
)


def encode_windows_text(text):
    return codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()


EXISTING_USER_FILES = {
    ".bashrc": b"# caf\xe9\nalias ll='ls -l'",
    ".profile": b"export EDITOR=vi\n",
    ".zshrc": b"setopt autocd\n",
    ".config/fish/config.fish": b"set -gx EDITOR vi\n",
    ".claude.json": b'{"numStartups":3,"mcpServers":{"other":{"command":"x"}}}',
    ".claude/settings.json": encode_windows_text(
        '{\n  // mine\n  "permissions": {\n    "allow": ["Bash(ls:*)"],\n  },\n}\n'
    ),
    ".codex/config.toml": encode_windows_text(
        '# mine\nmodel = "gpt-5.5"\n\n[mcp_servers.other]\ncommand = "x" # why\n'
    ),
    ".codex/AGENTS.md": b"Be brief.\r\n",
    ".gemini/settings.json": b'{\n\t/* theme */\n\t"ui": {"theme": "GitHub"}\n}',
    ".config/opencode/opencode.jsonc": b'// mine\n{ "theme": "nord", }\n',
    ".cursor/mcp.json": b"",
    ".codeium/windsurf/mcp_config.json": b'{\n  "mcpServers": {}\n}\n',
    ".cline/data/state.json": b"{}",
    ".kiro/settings/cli.json": b"{}",
    "Documents/PowerShell/Microsoft.PowerShell_profile.ps1": encode_windows_text("Set-Alias g git\n"),
}


class UserEnvironment:
    """Replaces this process's environment and working directory for one test, and runs `squeezr` in the process."""

    def __init__(self, tmp_path, monkeypatch):
        self.user_directory = tmp_path / "user"
        self.bin_directory = tmp_path / "bin"
        self.state_directory = tmp_path / "system"
        self.home = self.user_directory / ".squeezr"
        self.project = self.user_directory / "project"
        for directory in (self.user_directory, self.bin_directory, self.state_directory, self.project):
            directory.mkdir()
        program = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("system_program.py"))])
        for name in SYSTEM_PROGRAMS:
            self.add_program(name, f'exec {program} {name} "$@"')
        environment = build_clean_environment(
            tmp_path / "home", SHELL="/bin/bash", SYSTEM_STATE=str(self.state_directory)
        )
        environment |= {"PATH": f"{self.bin_directory}:/usr/bin:/bin", "SQUEEZR_HOME": str(self.home)}
        for name in list(os.environ):
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(self.project)
        self.port = int(environment["SQUEEZR_PORT"])

    def add_program(self, name, script="exit 0"):
        (self.bin_directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin_directory / name).chmod(0o755)

    def write_files(self, files):
        for name, data in files.items():
            (self.user_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.user_directory / name).write_bytes(data)

    def install_clients(self):
        self.write_files(EXISTING_USER_FILES)
        (self.user_directory / ".zshrc").rename(self.user_directory / "zshrc in dotfiles")
        (self.user_directory / ".zshrc").symlink_to("zshrc in dotfiles")
        for name in ("claude", "codex", "gemini", "opencode", "aider"):
            self.add_program(name)

    def take_snapshot(self):
        paths = [*self.user_directory.rglob("*"), *self.state_directory.iterdir()]
        return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}

    def take_snapshot_outside_home(self):
        """Return the snapshot without Squeezr's own home directory."""
        return {path: state for path, state in self.take_snapshot().items() if not path.is_relative_to(self.home)}

    def run_squeezr(self, *arguments, expected_exit_code=0, **options):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False, **options)
        assert result.exit_code == expected_exit_code, result.output
        return result

    def run_squeezr_json(self, *arguments, expected_exit_code=0):
        return json.loads(self.run_squeezr(*arguments, "--json", expected_exit_code=expected_exit_code).stdout)

    def read_system_calls(self):
        return [line.split("\t") for line in self.state_directory.with_suffix(".log").read_text().splitlines()]

    def run_in_shell(self, command, **variables):
        """Run `command` in a new interactive shell, and return its output."""
        options = {"env": os.environ | variables, "stdin": subprocess.DEVNULL, "start_new_session": True}
        result = subprocess.run(["bash", "-ic", command], capture_output=True, text=True, timeout=300, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def stop_proxy(self, *, force=False):
        control.stop_proxy(self.home, force=force)

    def stop_port_holder(self):
        """Free the port of a stopped proxy, as a logout does."""
        for path in self.home.glob(SOCKET_FILE_PATTERN):
            path.unlink(missing_ok=True)
