"""Defines the service that starts the proxy at login and restarts it on failure: systemd, launchd or Task Scheduler."""

import getpass
import os
import plistlib
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

from squeezr_addons.edits.journal import AnyEdit
from squeezr_addons.edits.operations import CreateFile, RunCommand
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service.login import RETRY_DELAY_SECONDS
from squeezr_addons.service.runtime import DRAIN_TIMEOUT_SECONDS
from squeezr_addons.system import HostEnvironment, run_program
from squeezr_addons.tls.trust import UPSTREAM_PROXY_VARIABLE

_DESCRIPTION = "Squeezr, a local proxy for coding agents"
_NORMAL_TASK_PRIORITY = 4
"""Task Scheduler's default, 7, is below normal."""
_LOGIN_ARGUMENTS = ("-P", "-m", "squeezr_addons.service.login")


@dataclass(frozen=True, slots=True)
class ServiceManager:
    name: str
    probe_command: tuple[str, ...]
    """A command that succeeds if the manager is available to this user."""
    start_command: tuple[str, ...]
    changes: list[AnyEdit]
    """The changes that install the service."""
    variable_command: tuple[str, ...]
    """A command that prints the manager's own value of SQUEEZR_COMPANY_PROXY, which the service inherits."""
    variable_location: str
    """Where the user sets that value."""

    def has_proxy_credentials(self) -> bool:
        """Return True if the service inherits an upstream proxy's URL with credentials."""
        try:
            output = run_program(self.variable_command)
        except SqueezrError:
            return False
        # systemd prints every variable, and launchd only the value.
        prefix = "" if self.name == "launchd" else rf"\s*{UPSTREAM_PROXY_VARIABLE}\b"
        return re.search(rf"^{prefix}.*@", output, re.MULTILINE) is not None


def get_service_manager(host_environment: HostEnvironment, home: Path) -> ServiceManager:
    if host_environment.platform == "darwin":
        return _create_launchd_manager(host_environment, home)
    if host_environment.platform == "win32":
        return _create_task_scheduler_manager(host_environment, home)
    return _create_systemd_manager(host_environment, home)


def create_launch_agent(
    host_environment: HostEnvironment, label: str, arguments: list[str], **plist_keys: object
) -> CreateFile:
    """Return the edit that creates a launchd agent, which runs `arguments` at login."""
    text = plistlib.dumps({"Label": label, "ProgramArguments": arguments, "RunAtLoad": True, **plist_keys}).decode()
    return CreateFile(str(host_environment.user_directory / "Library" / "LaunchAgents" / f"{label}.plist"), text)


def _quote_for_systemd(argument: str) -> str:
    for character, escape_sequence in (("\\", "\\\\"), ('"', '\\"'), ("%", "%%"), ("$", "$$"), ("\n", "\\n")):
        argument = argument.replace(character, escape_sequence)
    return f'"{argument}"'


def _create_systemd_manager(host_environment: HostEnvironment, home: Path) -> ServiceManager:
    # systemd accepts quotes, backslashes and dollar signs in an argument, but not in the program's path.
    command = ("/bin/sh", "-c", 'exec "$@"', "squeezr", sys.executable, *_LOGIN_ARGUMENTS, str(home))
    text = f"""\
[Unit]
Description={_DESCRIPTION}
StartLimitIntervalSec=0

[Service]
ExecStart={" ".join(map(_quote_for_systemd, command))}
SyslogIdentifier=squeezr
# The port holder outlives the proxy.
KillMode=process
Restart=on-failure
RestartSec={RETRY_DELAY_SECONDS}
TimeoutStopSec={DRAIN_TIMEOUT_SECONDS}

[Install]
WantedBy=default.target
"""
    systemctl = ("systemctl", "--user")
    unit = "squeezr.service"
    changes: list[AnyEdit] = [
        CreateFile(str(host_environment.config_directory / "systemd" / "user" / unit), text),
        RunCommand(
            (*systemctl, "enable", unit), (*systemctl, "disable", "--now", unit), (*systemctl, "is-enabled", unit)
        ),
    ]
    show_environment = (*systemctl, "show-environment")
    return ServiceManager(
        "systemd",
        show_environment,
        (*systemctl, "start", unit),
        changes,
        variable_command=show_environment,
        variable_location="in a file of ~/.config/environment.d, and log in again",
    )


def _create_launchd_manager(host_environment: HostEnvironment, home: Path) -> ServiceManager:
    domain = f"gui/{os.getuid()}"
    label = "local.squeezr.proxy"
    arguments = [sys.executable, *_LOGIN_ARGUMENTS, str(home)]
    plist_keys = {
        "KeepAlive": {"SuccessfulExit": False},
        "ProcessType": "Interactive",  # by default, launchd throttles CPU and I/O
        "ThrottleInterval": RETRY_DELAY_SECONDS,
        "ExitTimeOut": DRAIN_TIMEOUT_SECONDS,
    }
    agent = create_launch_agent(host_environment, label, arguments, **plist_keys)
    service = f"{domain}/{label}"
    load_service = RunCommand(
        ("launchctl", "bootstrap", domain, agent.path),
        ("launchctl", "bootout", service),
        ("launchctl", "print", service),
    )
    return ServiceManager(
        "launchd",
        ("launchctl", "print", domain),
        ("launchctl", "kickstart", service),
        [agent, load_service],
        variable_command=("launchctl", "getenv", UPSTREAM_PROXY_VARIABLE),
        variable_location="with `launchctl setenv` at each login",
    )


def _create_task_scheduler_manager(host_environment: HostEnvironment, home: Path) -> ServiceManager:
    user = "\\".join(filter(None, (host_environment.environment.get("USERDOMAIN"), getpass.getuser())))
    # pythonw has no console window.
    program = Path(sys.executable).with_name("pythonw.exe")
    text = f"""\
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <RegistrationInfo><Description>{_DESCRIPTION}</Description></RegistrationInfo>
  <Triggers><LogonTrigger><UserId>{escape(user)}</UserId></LogonTrigger></Triggers>
  <Principals><Principal id="Author"><LogonType>InteractiveToken</LogonType></Principal></Principals>
  <Settings>
    <MultipleInstancesPolicy>IgnoreNew</MultipleInstancesPolicy>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>{_NORMAL_TASK_PRIORITY}</Priority>
  </Settings>
  <Actions Context="Author">
    <Exec>
      <Command>{escape(str(program))}</Command>
      <Arguments>{" ".join(_LOGIN_ARGUMENTS)} "{escape(str(home))}" --supervise</Arguments>
    </Exec>
  </Actions>
</Task>
"""
    # The text is ASCII, because schtasks reads a file without a BOM in the system's code page.
    task_file = CreateFile(str(home / "task.xml"), text.encode("ascii", "xmlcharrefreplace").decode())
    name_option = ("/TN", "Squeezr")
    create_task = RunCommand(
        ("schtasks", "/Create", *name_option, "/XML", task_file.path, "/F"),
        ("schtasks", "/Delete", *name_option, "/F"),
        ("schtasks", "/Query", *name_option),
    )
    return ServiceManager(
        "Task Scheduler",
        ("schtasks", "/Query"),
        ("schtasks", "/Run", *name_option),
        [task_file, create_task],
        variable_command=("reg", "query", r"HKCU\Environment", "/v", UPSTREAM_PROXY_VARIABLE),
        variable_location="with `setx`",
    )
