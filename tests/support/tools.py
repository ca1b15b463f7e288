"""Real programs for the `real_client` tests, installed into .tools on first use."""

import re
import subprocess
import sys
import tomllib
import zlib
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
TOOLS_DIRECTORY = ROOT / ".tools"


def ensure_installed(name, install):
    """Return the directory of the tool `name`, calling `install(directory)` on first use."""
    directory = TOOLS_DIRECTORY / re.sub(r"[^\w.]+", "-", name).strip("-")
    TOOLS_DIRECTORY.mkdir(exist_ok=True)
    with FileLock(f"{directory}.lock"):
        done_marker = Path(f"{directory}.done")
        if not done_marker.exists():
            directory.mkdir(exist_ok=True)
            install(directory)
            done_marker.touch()
    return directory


def install_from_npm(*packages):
    """Install the pinned `packages` from npm, and return their bin directory."""

    def install_packages(directory):
        subprocess.run(["npm", "install", "--silent", "--prefix", directory, *packages], check=True)

    return ensure_installed("-".join(packages), install_packages) / "node_modules" / ".bin"


def install_from_conda(package):
    """Install `package` from conda-forge, and return its bin directory."""

    def install_packages(directory):
        subprocess.run(
            ["micromamba", "create", "-q", "-y", "-p", directory / "env", "-c", "conda-forge", package], check=True
        )

    return ensure_installed(package, install_packages) / "env" / "bin"


def install_embeddings_extra():
    """Install the `embeddings` extra at the versions of uv.lock, and return its directory for the import path."""
    uv = ROOT / "scripts" / "uv"
    export_command = [uv, "export", "-q", "--frozen", "--no-dev", "--no-emit-project", "--extra", "embeddings"]
    constraints = subprocess.check_output([*export_command, "--no-hashes"], cwd=ROOT)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    def install_packages(directory):
        command = [uv, "pip", "install", "-q", "--python", sys.executable, "--target", directory, "--constraints", "-"]
        subprocess.run([*command, *project["optional-dependencies"]["embeddings"]], input=constraints, check=True)

    return ensure_installed(f"embeddings-{zlib.crc32(constraints):08x}", install_packages)


def install_claude_code():
    return install_from_npm("@anthropic-ai/claude-code@2.1.358") / "claude"


CLAUDE_VARIABLES = {
    "ANTHROPIC_API_KEY": "sk-ant-api03-dummy",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
