"""The pinned coding agents other than Claude Code, and the settings that disable their updates and telemetry."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.tools import ROOT, ensure_installed, install_from_conda, install_from_npm


def install_codex():
    return install_from_npm("@openai/codex@0.177.4") / "codex"


def install_gemini():
    return install_from_npm("@google/gemini-cli@0.72.0") / "gemini"


def install_opencode():
    return install_from_npm("opencode-ai@1.19.5") / "opencode"


def install_copilot():
    return install_from_npm("@github/copilot@1.0.102") / "copilot"


def install_qwen():
    return install_from_npm("@qwen-code/qwen-code@0.35.1") / "qwen"


def install_pi():
    return install_from_npm("@earendil-works/pi-coding-agent@1.12.0") / "pi"


def install_cline():
    return install_from_npm("cline@3.0.76") / "cline"


def install_node():
    """Return the bin directory of Node 22, which Qwen Code and Pi require."""
    return install_from_conda("nodejs=22.22.3")


def install_aider():
    return install_from_pypi("aider-chat==0.86.2", "audioop-lts; python_version >= '3.13'") / "aider"


def install_from_pypi(*packages):
    """Install the pinned `packages` into a virtual environment, and return its bin directory."""

    def install_packages(directory):
        uv = ROOT / "scripts" / "uv"
        subprocess.run([uv, "venv", "-q", "--clear", "--python", sys.executable, directory], check=True)
        subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "--python", directory, *packages], check=True)

    return ensure_installed(packages[0], install_packages) / "bin"


CODEX_CONFIG = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false\n"
GEMINI_API_KEY_VARIABLES = {"GEMINI_API_KEY": "AIza-dummy", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
GEMINI_SETTINGS = {
    "general": {"enableAutoUpdate": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
}
OPENCODE_VARIABLES = {
    f"OPENCODE_DISABLE_{name}": "1"
    for name in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
}
AIDER_FLAGS = ["--yes-always", "--no-check-update", "--analytics-disable", "--no-show-model-warnings", "--no-pretty"]


def write_gemini_settings(environment, **extra_settings):
    """Write Gemini CLI's settings file in the `HOME` of `environment`, and return its path."""
    path = Path(environment["HOME"], ".gemini", "settings.json")
    path.parent.mkdir()
    path.write_text(json.dumps(GEMINI_SETTINGS | extra_settings))
    return path
