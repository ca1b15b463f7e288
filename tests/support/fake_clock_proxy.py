"""Runs the real proxy on a fake clock that advances when the process receives a signal."""

import signal
import sys
import time

ADVANCE_CLOCK_SIGNAL = signal.SIGUSR1


def build_fake_clock_command(seconds):
    return (sys.executable, __file__, str(seconds))


def advance_proxy_clock(proxy):
    proxy.process.send_signal(ADVANCE_CLOCK_SIGNAL)
    for _ in range(2):  # the first request wakes the event loop, and its timers have run by the second
        assert proxy.http.get("/squeezr/health").status_code == 200


def _run_proxy(seconds):
    """Run the proxy; each signal adds `seconds`. The wall clock is otherwise frozen, so a slow host adds no time."""
    offsets = []
    start_time = time.time()
    real_monotonic = time.monotonic
    time.time, time.monotonic = lambda: start_time + sum(offsets), lambda: real_monotonic() + sum(offsets)
    signal.signal(ADVANCE_CLOCK_SIGNAL, lambda *_: offsets.append(seconds))

    from squeezr_addons.__main__ import main

    sys.argv[1:] = ["run"]
    main()


if __name__ == "__main__":
    sys.path.pop(0)  # modules in this directory would shadow libraries
    _run_proxy(int(sys.argv[1]))
