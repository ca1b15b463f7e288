"""Runs the client of a launch as a child process, which gets this process's terminal and signals."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

_CHILD_POLL_SECONDS = 0.5
_RELAYED_SIGNALS = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT")


def run_child(command: Sequence[str], environment: Mapping[str, str], on_poll: Callable[[int], None]) -> int:
    """Run `command` with this process's terminal and signals, and return its exit code or negated signal number.

    `on_poll` is called periodically with the child's pid.
    """
    # Python's own descriptors are not inheritable. The shell's must stay open, as in `claude --mcp-config <(...)`.
    child = subprocess.Popen(command, env=environment, close_fds=False)

    def relay_signal(signal_number: int, _: object) -> None:
        # The terminal also sends keyboard signals to the child, which may quit if it gets one twice.
        if not (signal.Signals(signal_number).name in _KEYBOARD_SIGNALS and _is_in_foreground()):
            child.send_signal(signal_number)

    for name in _RELAYED_SIGNALS:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), relay_signal)
    while child.poll() is None:
        on_poll(child.pid)
        _wait_for_child(child)
    return child.returncode


def _wait_for_child(child: subprocess.Popen[bytes]) -> None:
    """Wait up to `_CHILD_POLL_SECONDS` for `child` to exit.

    Linux reports a signal's sender, so there a `kill -INT` is distinguished from the keyboard's signal, and relayed.
    """
    if sys.platform != "linux":
        with suppress(subprocess.TimeoutExpired):
            child.wait(_CHILD_POLL_SECONDS)
        return
    awaited_signals = {signal.SIGINT, signal.SIGQUIT, signal.SIGCHLD}
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited_signals)
    try:
        if child.poll() is not None:
            return
        signal_info = signal.sigtimedwait(awaited_signals, _CHILD_POLL_SECONDS)
        # A signal from the kernel has a positive `si_code`.
        if signal_info and signal_info.si_code <= 0 and signal_info.si_pid != child.pid:
            child.send_signal(signal_info.si_signo)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _is_in_foreground() -> bool:
    if os.name == "nt":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
