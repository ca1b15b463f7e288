import subprocess

import pytest

from squeezr_addons import __version__
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service.updates import (
    PackageOrigin,
    build_update_commands,
    check_updates,
    get_package_origin,
    install_update,
)


def run_git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", directory, *identity, *arguments], text=True).strip()


@pytest.fixture
def source_repository(tmp_path):
    directory = tmp_path / "source"
    directory.mkdir()
    (directory / "pyproject.toml").write_text(f'[project]\nversion = "{__version__}"\n')
    run_git(directory, "init", "-q")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-qm", "First")
    return directory


def test_git_installation_is_compared_with_remote(source_repository):
    direct_url = {
        "url": source_repository.as_uri(),
        "vcs_info": {"vcs": "git", "commit_id": run_git(source_repository, "rev-parse", "HEAD")},
    }
    assert check_updates(PackageOrigin("pip", direct_url)).available is False
    run_git(source_repository, "commit", "-qm", "Second", "--allow-empty")
    assert check_updates(PackageOrigin("pip", direct_url)).available is True
    assert build_update_commands(PackageOrigin("pip", direct_url))[0][-1] == f"git+{source_repository.as_uri()}"


def test_update_pulls_clone_and_runs_original_installer(source_repository, tmp_path, monkeypatch):
    run_git(tmp_path, "clone", "-q", source_repository, "my clone")
    clone = tmp_path / "my clone"
    origin = PackageOrigin("uv", {"url": clone.as_uri(), "dir_info": {}})
    run_git(source_repository, "commit", "-qm", "Second", "--allow-empty")
    assert check_updates(origin).available is True
    uv = tmp_path / "uv"
    uv.write_text('#!/bin/sh\necho "$@" > "$0.called"\n')
    uv.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    install_update(origin)
    assert run_git(clone, "rev-parse", "HEAD") == run_git(source_repository, "rev-parse", "HEAD")
    assert uv.with_suffix(".called").read_text().endswith(f" {clone}\n")


def test_missing_source_directory_raises_error(tmp_path):
    with pytest.raises(SqueezrError, match="no longer holds Squeezr"):
        check_updates(PackageOrigin("pipx", {"url": tmp_path.as_uri(), "dir_info": {}}))


def test_package_origin_has_source_directory():
    assert (get_package_origin().source_directory / "pyproject.toml").exists()
