"""Decides whether a new shell gets the proxy's base URL: `python -m squeezr_addons.service.port_check HOME PORT`.

No holder runs before login, so another program may have bound the port by then. Each new shell runs this, so it imports
little if a holder exists.
"""

import sys
from pathlib import Path

from squeezr_addons.service.listener import has_holder, hold_free_port

_HEALTH_TIMEOUT_SECONDS = 1


def claim_port(home: Path, port: int) -> bool:
    """Return True if the holder or the proxy of `home` has `port`. If it is free, start a holder."""
    if has_holder(home, port):
        return True
    from squeezr_addons.service.runtime import fetch_own_health

    hold_free_port(home, port)
    if not has_holder(home, port) and fetch_own_health(home, port, _HEALTH_TIMEOUT_SECONDS):
        return True  # a proxy that could not start a holder
    return has_holder(home, port)


if __name__ == "__main__" and not claim_port(Path(sys.argv[1]), int(sys.argv[2])):
    sys.exit(f"squeezr: port {sys.argv[2]} is not Squeezr's, so this shell connects directly. Run `squeezr doctor`.")
