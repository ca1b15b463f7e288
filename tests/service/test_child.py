"""Signal delivery to a launch that is in the terminal's foreground."""

import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.proxy import wait_until

CLIENT_SCRIPT = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, awaited := {signal.SIGINT, signal.SIGUSR1})
print("ready", flush=True)
while signal.sigwait(awaited) == signal.SIGINT:
    print("interrupted", flush=True)
"""
LAUNCH_SCRIPT = f"""
import fcntl, os, sys, termios
from squeezr_addons.service import child
child._CHILD_POLL_SECONDS = 30
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
sys.exit(child.run_child([sys.executable, "-c", {CLIENT_SCRIPT!r}], os.environ, lambda pid: None))
"""


@pytest.mark.parametrize("sender", ["keyboard", "kill"])
def test_sigint_is_delivered_to_client_once(sender):
    master_fd, slave_fd = pty.openpty()
    options = {"stdin": slave_fd, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", LAUNCH_SCRIPT], **options) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        wait_until(lambda: psutil.Process(launcher.pid).status() == psutil.STATUS_SLEEPING)
        if sender == "keyboard":
            os.write(master_fd, b"\x03")
        else:
            launcher.send_signal(signal.SIGINT)
        assert launcher.stdout.readline() == "interrupted\n"
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.stdout.read() == ""
        assert launcher.wait(60) == 0
    os.close(master_fd)
    os.close(slave_fd)
