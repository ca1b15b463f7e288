"""The entry point of installed services: `python -m squeezr_addons.service.login HOME [--supervise]`."""

import os
import subprocess
import sys
import time
from pathlib import Path

from squeezr_addons.service.listener import hold_free_port
from squeezr_addons.service.runtime import Installation

SUPERVISED_VARIABLE = "SQUEEZR_SUPERVISED"
RESTART_EXIT_CODE = 75
RETRY_DELAY_SECONDS = 2
SERVE_COMMAND = (sys.executable, "-P", "-m", "squeezr_addons", "run", "--background")


def run_service(home: Path, *, supervise: bool) -> None:
    """Replace this process with the proxy or, if `supervise` is set, rerun the proxy until it exits with code 0."""
    installation = Installation(home)
    if installation.routes:
        hold_free_port(home, installation.port)
    environment = os.environ | installation.resolve_service_variables(os.environ) | {"SQUEEZR_HOME": str(home)}
    if not supervise:
        os.execve(SERVE_COMMAND[0], SERVE_COMMAND, environment)
    # Task Scheduler retries a task that could not be launched, but not one that fails later.
    while True:
        exit_code = subprocess.call(SERVE_COMMAND, env=environment | {SUPERVISED_VARIABLE: "1"})
        if exit_code == 0:
            return
        if exit_code != RESTART_EXIT_CODE:
            time.sleep(RETRY_DELAY_SECONDS)


if __name__ == "__main__":
    run_service(Path(sys.argv[1]), supervise="--supervise" in sys.argv[2:])
