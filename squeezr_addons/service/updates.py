"""Updates Squeezr from the source that it was installed from. PyPI is never used: we do not own the name there."""

import importlib.metadata
import json
import shlex
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from squeezr_addons import __version__
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import run_program, try_run_program

_INSTALL_TIMEOUT_SECONDS = 900
_INSTALLERS_BY_METADATA_FILE = {"uv-receipt.toml": "uv tool", "pipx_metadata.json": "pipx"}


@dataclass(frozen=True, slots=True)
class PackageOrigin:
    installer: str
    """uv tool, pipx, uv or pip."""
    direct_url: dict[str, Any]
    """The installer's direct_url.json."""

    @property
    def source_directory(self) -> Path | None:
        if "dir_info" not in self.direct_url:
            return None
        return Path(url2pathname(urlsplit(self.direct_url["url"]).path))

    @property
    def source(self) -> str:
        """The source as an argument for the installer."""
        vcs_info = self.direct_url.get("vcs_info")
        if not vcs_info:
            return str(self.source_directory or self.direct_url["url"])
        url = f"{vcs_info['vcs']}+{self.direct_url['url']}"
        if vcs_info.get("requested_revision"):
            url += f"@{vcs_info['requested_revision']}"
        return url


@dataclass(frozen=True, slots=True)
class UpdateCheck:
    version: str
    source: str
    available: bool | None
    """None if the source cannot show whether it has changed."""
    message: str


def get_package_origin() -> PackageOrigin:
    distribution = importlib.metadata.distribution("squeezr")
    direct_url = distribution.read_text("direct_url.json")
    if not direct_url:
        raise SqueezrError("this installation has no direct_url.json to name its source; update it as you installed it")
    return PackageOrigin(_find_installer(), json.loads(direct_url))


def _find_installer() -> str:
    for file_name, installer in _INSTALLERS_BY_METADATA_FILE.items():
        if Path(sys.prefix, file_name).exists():
            return installer
    return (importlib.metadata.distribution("squeezr").read_text("INSTALLER") or "pip").strip()


def get_removal_command() -> str:
    """Return the shell command that removes this installation of the package."""
    installer = _find_installer()
    if installer in _INSTALLERS_BY_METADATA_FILE.values():
        return f"{installer} uninstall squeezr"
    if installer == "uv":
        return shlex.join(["uv", "pip", "uninstall", "--python", sys.executable, "squeezr"])
    return shlex.join([sys.executable, "-m", "pip", "uninstall", "squeezr"])


def check_updates(origin: PackageOrigin | None = None) -> UpdateCheck:
    """Return whether `origin` has a newer version. This may use the network, so it runs only on the user's request."""
    origin = origin or get_package_origin()
    is_available = _is_installation_outdated(origin)
    message = {
        True: f"{origin.source} has a newer Squeezr. `squeezr update` installs it.",
        False: f"Squeezr {__version__} is up to date with {origin.source}.",
        None: f"{origin.source} cannot say whether it has changed. `squeezr update` installs it again.",
    }[is_available]
    return UpdateCheck(__version__, origin.source, is_available, message)


def build_update_commands(origin: PackageOrigin) -> list[list[str]]:
    commands = [_build_install_command(origin)]
    if origin.source_directory and _get_tracked_branch(origin.source_directory):
        commands.insert(0, ["git", "-C", str(origin.source_directory), "pull", "--ff-only"])
    return commands


def _build_install_command(origin: PackageOrigin) -> list[str]:
    # uv tool and pipx keep their own record of the source and of the selected extras.
    if origin.installer == "uv tool":
        return ["uv", "tool", "upgrade", "--reinstall", "squeezr"]
    if origin.installer == "pipx":
        return ["pipx", "reinstall", "squeezr"]
    if origin.installer == "uv":
        command = ["uv", "pip", "install", "--python", sys.executable, "--reinstall-package=squeezr"]
    else:
        command = [sys.executable, "-m", "pip", "install", "--force-reinstall"]
    if origin.direct_url.get("dir_info", {}).get("editable"):
        command.append("--editable")
    return [*command, origin.source]


def install_update(origin: PackageOrigin) -> None:
    for command in build_update_commands(origin):
        run_program(command, _INSTALL_TIMEOUT_SECONDS)


def _is_installation_outdated(origin: PackageOrigin) -> bool | None:
    """Return whether the source is newer than this installation, or None if that cannot be determined."""
    vcs_info = origin.direct_url.get("vcs_info")
    if vcs_info and vcs_info["vcs"] == "git":
        revision = vcs_info.get("requested_revision") or "HEAD"
        command = ["git", "ls-remote", "--", origin.direct_url["url"], revision, f"{revision}^{{}}"]
        remote_refs = run_program(command).split()
        return bool(remote_refs) and vcs_info["commit_id"] not in remote_refs
    directory = origin.source_directory
    if not directory:
        return None
    try:
        source_version = tomllib.loads((directory / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    except (OSError, ValueError, KeyError):
        raise SqueezrError(f"the source directory {directory} no longer holds Squeezr") from None
    if source_version != __version__:
        return True
    tracked_branch = _get_tracked_branch(directory)
    if not tracked_branch:
        return None
    git_command = ["git", "-C", str(directory)]
    remote_commit = run_program([*git_command, "ls-remote", "--", *tracked_branch]).partition("\t")[0]
    return not try_run_program([*git_command, "merge-base", "--is-ancestor", remote_commit, "HEAD"])


def _get_tracked_branch(directory: Path) -> list[str]:
    """Return the remote and the remote branch that the checkout in `directory` tracks, or an empty list."""
    if not (directory / ".git").exists():
        return []
    format_option = "--format=%(if)%(HEAD)%(then)%(upstream:remotename) %(upstream:remoteref)%(end)"
    return run_program(["git", "-C", str(directory), "for-each-ref", format_option, "refs/heads"]).split()
