"""A fake of the system program that its first argument names. A service that it starts runs as a real process."""

import os
import sys

name, *arguments = sys.argv[1:]
state_directory = os.environ["SYSTEM_STATE"]


def get_state_path(key):
    return os.path.join(state_directory, key)


def read_state(key):
    if not os.path.exists(get_state_path(key)):
        sys.exit(f"{name}: there is no {key}")
    with open(get_state_path(key)) as file:
        return file.read()


def write_state(key, value=""):
    with open(get_state_path(key), "w") as file:
        file.write(value)


def read_manager_variables():
    variable = "SQUEEZR_COMPANY_PROXY"
    return {variable: read_state(variable)} if os.path.exists(get_state_path(variable)) else {}


def run_service():
    import shlex
    import subprocess

    with open(read_state("service"), "rb") as file:
        data = file.read()
    if name == "launchctl":
        import plistlib

        command = plistlib.loads(data)["ProgramArguments"]
    elif name == "schtasks":
        from xml.etree import ElementTree

        command = [sys.executable, *shlex.split(ElementTree.fromstring(data).findtext(".//{*}Arguments"))]
    else:
        line = data.decode().partition("ExecStart=")[2].partition("\n")[0]
        command = shlex.split(line.replace("%%", "%").replace("$$", "$"))
        if set(command[0]) & set("\"'\\$"):
            sys.exit("Executable name contains special characters")
    null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.Popen(
        command, env={"HOME": os.environ["HOME"], **read_manager_variables()}, start_new_session=True, **null_streams
    )


with open(f"{state_directory}.log", "a") as log:
    print(name, *arguments, sep="\t", file=log)
if name in os.environ.get("SYSTEM_FAILS", "").split():
    sys.exit(f"{name}: not available")

match name, *arguments:
    case "systemctl", _, "enable", unit:
        write_state("service", os.path.expanduser(f"~/.config/systemd/user/{unit}"))
    case ("launchctl", "bootstrap", _, path) | ("schtasks", "/Create", _, _, "/XML", path, _):
        write_state("service", path)
    case ("systemctl", _, "start", _) | ("launchctl", "kickstart", _) | ("schtasks", "/Run", *_):
        run_service()
    case ("systemctl", _, "disable", *_) | ("launchctl", "bootout", _) | ("schtasks", "/Delete", *_):
        os.remove(get_state_path("service"))
    case ("systemctl", _, "is-enabled", _) | ("schtasks", "/Query", _, _):
        read_state("service")
    case "systemctl", _, "show-environment":
        for variable, value in read_manager_variables().items():
            print(f"{variable}={value}")
    case "launchctl", "print", target if "squeezr" in target:
        read_state("service")
    case ("launchctl", "setenv", variable, value) | ("setx", variable, value):
        write_state(variable, value)
    case ("launchctl", "unsetenv", variable) | ("reg", "delete", _, _, variable, _):
        os.remove(get_state_path(variable))
    case "launchctl", "getenv", variable:
        print(read_state(variable))
    case "reg", "query", key, _, variable:
        print(f"\n{key}\n    {variable}    REG_SZ    {read_state(variable)}\n")
