"""Access to the operating system: private files, file locks, subprocesses and per-user directories.

`status` and `statusline` load this module, so slow imports are inside the functions that need them.
"""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from squeezr_addons.errors import SqueezrError

_MAX_ERROR_OUTPUT_LENGTH = 2000


class HostEnvironment(NamedTuple):
    """The platform and environment variables that determine where this user's programs store their settings."""

    platform: str = sys.platform
    environment: Mapping[str, str] = os.environ

    @property
    def user_directory(self) -> Path:
        return Path.home()

    @property
    def config_directory(self) -> Path:
        return self.resolve_directory("XDG_CONFIG_HOME", ".config")

    @property
    def app_data_directory(self) -> Path:
        """The directory in which desktop applications store their settings."""
        if self.platform == "win32":
            return self.resolve_directory("APPDATA", "AppData/Roaming")
        if self.platform == "darwin":
            return self.user_directory / "Library" / "Application Support"
        return self.config_directory

    def resolve_directory(self, variable: str, default: str) -> Path:
        """Return the directory in the environment `variable`, or else `default` under the user's directory."""
        return Path(self.environment.get(variable) or self.user_directory / default).expanduser().absolute()

    def has_program(self, program: str) -> bool:
        return shutil.which(program, path=self.environment.get("PATH")) is not None


def get_home_directory() -> Path:
    """Return the directory of this user's Squeezr state and config."""
    return Path(os.environ.get("SQUEEZR_HOME") or "~/.squeezr").expanduser().absolute()


def ensure_private_file(path: Path) -> Path:
    """Create `path` and its directory with owner-only permissions if they are missing, and return `path`."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Closing any descriptor of a file drops this process's SQLite locks on it, so an existing file is not opened.
    if not path.exists():
        path.touch(mode=0o600)
    return path


def write_private_file(path: Path, text: str) -> None:
    """Atomically replace `path` by an owner-only file that contains `text`."""
    with suppress(OSError, ValueError):
        if path.read_text(encoding="utf-8") == text and not path.stat().st_mode & 0o077:
            return  # Skipping the write also succeeds on a full disk.
    temp_path = ensure_private_file(path.with_name(f"{path.name}.{os.getpid()}.tmp"))
    try:
        temp_path.write_text(text, encoding="utf-8")
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def is_writable_directory(directory: Path) -> bool:
    """Return True if a temporary file can be written in `directory`, or in its nearest existing parent.

    Checking permissions would not detect a full disk.
    """
    import tempfile

    try:
        existing_directory = next(filter(Path.exists, (directory, *directory.parents)))
        with tempfile.TemporaryFile(dir=existing_directory) as file:
            file.write(bytes(4096))
    except OSError:
        return False
    return True


def find_repository_root(directory: Path) -> Path | None:
    """Return the root of the git repository that contains `directory`, if any."""
    return next(filter(_is_repository_root, (directory, *directory.parents)), None)


def iter_project_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory` and its parents, up to the root of its git repository if it is in one."""
    for path in (directory, *directory.parents):
        yield path
        if _is_repository_root(path):
            return


def _is_repository_root(directory: Path) -> bool:
    return os.path.exists(directory / ".git")


def acquire_file_lock(path: Path, timeout_seconds: float = -1) -> AbstractContextManager[object]:
    """Lock `path` and return a context manager that releases it. Raise filelock.Timeout after `timeout_seconds`.

    If `path` cannot be written, nothing is locked. Binding the port then still excludes a second proxy.
    """
    from filelock import FileLock, Timeout

    try:
        return FileLock(ensure_private_file(path), mode=0o600, is_singleton=True).acquire(timeout=timeout_seconds)
    except Timeout:
        raise
    except OSError:
        return nullcontext()


def run_program(command: Sequence[str], timeout_seconds: float = 30) -> str:
    """Run `command` and return its stdout. Raise SqueezrError, with the program's output, if it fails."""
    import subprocess

    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_seconds,
            env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SqueezrError(f"cannot run {command[0]}: {error}") from None
    if process.returncode:
        output = (process.stderr or process.stdout).strip()
        raise SqueezrError(f"`{' '.join(command)}` failed: {output[-_MAX_ERROR_OUTPUT_LENGTH:]}")
    return process.stdout


def try_run_program(command: Sequence[str]) -> bool:
    """Run `command` and return True if it succeeds."""
    try:
        run_program(command)
    except SqueezrError:
        return False
    return True
