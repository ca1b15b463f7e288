"""Plans the changes to the user's environment: shell profiles, desktop session variables and the trust store."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives import hashes

from squeezr_addons.clients.base import Changes, find_console_script
from squeezr_addons.edits.operations import AddTextBlock, CreateFile, RunCommand, SetSessionVariable
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service.autostart import create_launch_agent
from squeezr_addons.system import HostEnvironment
from squeezr_addons.tls import authority

_DEBIAN_CERTIFICATE_PATH = "/usr/local/share/ca-certificates/squeezr.crt"
_ENVIRONMENT_D_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "$": "$$"})


class ShellVariable(NamedTuple):
    value: str
    expected_value: str | None = None
    """If not None, a shell with any other value keeps its own, because that is a provider unknown to the route."""
    flag_variable: str = ""
    """A variable that is set to `true` along with this one, unless the shell has already set it."""
    check_command: tuple[str, ...] = ()
    """If this command fails in a new shell, the variable gets `expected_value`, or is unset if that is empty."""


# Shell profiles


def plan_profile_changes(
    host_environment: HostEnvironment, variables: Mapping[str, ShellVariable], aliased_programs: Sequence[str]
) -> Changes:
    """Return the changes that export `variables` and start `aliased_programs` through `squeezr run` in new shells.

    They do not replace an alias or function that the user has defined, and define none if Squeezr has been removed.
    """
    if host_environment.platform == "win32":
        return _plan_powershell_changes(host_environment, aliased_programs)
    if not variables and not aliased_programs:
        return []
    changes: Changes = []
    for path in _find_shell_profiles(host_environment):
        if path.suffix == ".fish":
            lines = [_format_fish_export(name, variable) for name, variable in variables.items()]
            lines += [_format_fish_alias(program) for program in aliased_programs]
        else:
            lines = [_format_posix_export(name, variable) for name, variable in variables.items()]
            lines += [_format_posix_alias(program) for program in aliased_programs]
        changes.append(AddTextBlock(str(path), "squeezr", tuple(lines)))
    return changes


def _plan_powershell_changes(host_environment: HostEnvironment, aliased_programs: Sequence[str]) -> Changes:
    """Return changes to the existing profiles only. Where scripts are disabled, a new one would fail in each window."""
    script_path = str(find_console_script("squeezr")).replace("'", "''")
    functions = [f"function {name} {{ & '{script_path}' run '--' {name} @args }}" for name in aliased_programs]
    lines = tuple(f"if (Test-Path -LiteralPath '{script_path}') {{ {function} }}" for function in functions)
    changes: Changes = []
    for edition in ("PowerShell", "WindowsPowerShell"):
        path = host_environment.user_directory / "Documents" / edition / "Microsoft.PowerShell_profile.ps1"
        if lines and path.exists():
            changes.append(AddTextBlock(str(path), "squeezr", lines))
    return changes


def _find_shell_profiles(host_environment: HostEnvironment) -> list[Path]:
    """Return the profiles that exist, and those that the user's shell reads."""
    user_directory = host_environment.user_directory
    shell = Path(host_environment.environment.get("SHELL", "sh")).name
    # Bash reads only the first login profile that exists, so creating one would hide the others.
    bash_profiles = (user_directory / ".bash_profile", user_directory / ".bash_login")
    login_profile = next(filter(Path.exists, bash_profiles), user_directory / ".profile")
    profiles_by_shell = {
        "bash": user_directory / ".bashrc",
        "zsh": host_environment.resolve_directory("ZDOTDIR", "") / ".zshrc",
        "fish": host_environment.config_directory / "fish" / "config.fish",
    }
    required_profiles = {profiles_by_shell.get(shell)}
    if shell not in ("zsh", "fish"):
        required_profiles.add(login_profile)
    return [path for path in (login_profile, *profiles_by_shell.values()) if path in required_profiles or path.exists()]


def _build_route_glob(url: str) -> str:
    """Return a shell pattern that matches the route of `url` on any port."""
    return f"http://127.0.0.1:*/r/{url.rpartition('/')[2]}"


def _format_posix_export(name: str, variable: ShellVariable) -> str:
    command = f"export {name}={shlex.quote(variable.value)}"
    flag = variable.flag_variable
    if flag:
        command += f' {flag}="${{{flag}-true}}"'
    if variable.expected_value is None:
        return command
    if variable.check_command:
        fallback = f"unset {name}"
        if variable.expected_value:
            fallback = f"export {name}={shlex.quote(variable.expected_value)}"
        command = f"if {shlex.join(variable.check_command)}; then {command}; else {fallback}; fi"
    patterns = f"{shlex.quote(variable.expected_value)}|{_build_route_glob(variable.value)}"
    return f'case "${{{name}-}}" in {patterns}) {command};; esac'


def _format_posix_alias(program: str) -> str:
    script_path = shlex.quote(str(find_console_script("squeezr")))
    alias = f"alias {program}={shlex.quote(f'{script_path} run -- {program}')}"
    return f'case "$(command -v {program})" in /*) if [ -x {script_path} ]; then {alias}; fi;; esac'


def _quote_for_fish(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _format_fish_export(name: str, variable: ShellVariable) -> str:
    command = f"set -gx {name} {_quote_for_fish(variable.value)}"
    flag = variable.flag_variable
    if flag:
        command += f"; set -q {flag}; or set -gx {flag} true"
    if variable.expected_value is None:
        return command
    if variable.check_command:
        fallback = f"set -e {name}"
        if variable.expected_value:
            fallback = f"set -gx {name} {_quote_for_fish(variable.expected_value)}"
        command = f"if {' '.join(map(_quote_for_fish, variable.check_command))}; {command}; else; {fallback}; end"
    patterns = f"{_quote_for_fish(variable.expected_value)} '{_build_route_glob(variable.value)}'"
    return f'switch "${name}"; case {patterns}; {command}; end'


def _format_fish_alias(program: str) -> str:
    script_path = _quote_for_fish(str(find_console_script("squeezr")))
    function = f"function {program}; {script_path} run -- {program} $argv; end"
    return f"if not functions -q {program}; and test -x {script_path}; {function}; end"


# The desktop session


def plan_session_changes(host_environment: HostEnvironment, variables: Mapping[str, str]) -> Changes:
    """Return the changes that set `variables` for the programs that the desktop starts."""
    if not variables:
        return []
    if host_environment.platform == "win32":
        # Names are case-insensitive on Windows, so the lowercase duplicates are omitted.
        return [SetSessionVariable("setx", name, value) for name, value in variables.items() if name.isupper()]
    if host_environment.platform == "darwin":
        # launchctl discards its variables at logout, so an agent sets them again at login.
        script = "; ".join(shlex.join(["/bin/launchctl", "setenv", name, value]) for name, value in variables.items())
        agent = create_launch_agent(host_environment, "local.squeezr.environment", ["/bin/sh", "-c", script])
        return [agent, *(SetSessionVariable("launchctl", name, value) for name, value in variables.items())]
    lines = tuple(f'{name}="{value.translate(_ENVIRONMENT_D_ESCAPES)}"' for name, value in variables.items())
    path = host_environment.config_directory / "environment.d" / "90-squeezr.conf"
    return [AddTextBlock(str(path), "squeezr", lines)]


# The system's trust store, which only `setup --system-proxy` changes


def plan_trust_changes(host_environment: HostEnvironment, home: Path) -> Changes:
    """Return the changes that add the CA of `home` to the trust store.

    They add a copy of the certificate, so that it can still be removed after the CA has been replaced.
    """
    certificate = authority.load_ca_certificate(home)
    if certificate:
        fingerprint = certificate.fingerprint(hashes.SHA1()).hex()
        pem_text = authority.get_certificate_path(home).read_text(encoding="utf-8")
    else:
        fingerprint = "new"
        pem_text = "new"
    copy_path = str(authority.get_ca_directory(home) / f"trusted-{fingerprint}.pem")
    return [CreateFile(copy_path, pem_text), _build_trust_command(host_environment, copy_path, fingerprint)]


def _build_trust_command(host_environment: HostEnvironment, certificate_path: str, fingerprint: str) -> RunCommand:
    if host_environment.platform == "win32":
        certutil = ("certutil", "-user")
        return RunCommand(
            (*certutil, "-addstore", "Root", certificate_path), (*certutil, "-delstore", "Root", fingerprint)
        )
    if host_environment.platform == "darwin":
        keychain = str(host_environment.user_directory / "Library" / "Keychains" / "login.keychain-db")
        add_command = ("security", "add-trusted-cert", "-r", "trustRoot", "-p", "ssl", "-k", keychain, certificate_path)
        return RunCommand(add_command, ("security", "delete-certificate", "-t", "-Z", fingerprint.upper(), keychain))
    if host_environment.has_program("update-ca-certificates") or host_environment.has_program(
        "/usr/sbin/update-ca-certificates"
    ):
        return RunCommand(
            (
                "sudo",
                "sh",
                "-c",
                f'install -m 644 "$0" {_DEBIAN_CERTIFICATE_PATH} && update-ca-certificates',
                certificate_path,
            ),
            ("sudo", "sh", "-c", f"rm -f {_DEBIAN_CERTIFICATE_PATH} && update-ca-certificates --fresh"),
        )
    if host_environment.has_program("trust"):
        return RunCommand(
            ("sudo", "trust", "anchor", "--store", certificate_path),
            ("sudo", "trust", "anchor", "--remove", certificate_path),
        )
    raise SqueezrError("--system-proxy needs update-ca-certificates or p11-kit's trust, to have the CA trusted")
