"""Restarts the real proxy whenever it exits. It forks after the imports, so each start is fast."""

import os

import mitmproxy.tools.dump  # noqa: F401

import squeezr_addons.addons.compression
import squeezr_addons.addons.stats  # noqa: F401
from squeezr_addons.compression.tokenizer import get_encoding
from squeezr_addons.server import run_server
from squeezr_addons.system import get_home_directory

if __name__ == "__main__":
    get_encoding()
    while True:
        child_pid = os.fork()
        if child_pid == 0:
            break
        os.waitpid(child_pid, 0)
    run_server(
        get_home_directory(),
        web=False,
        until_idle=False,
        background=False,
        on_ready=lambda *_: print(os.getpid(), flush=True),
    )
