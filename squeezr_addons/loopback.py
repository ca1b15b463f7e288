"""Distinguishes this account's programs from web pages and other accounts, which can also reach a loopback port."""

import os
import re
import socket
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress

type Address = tuple[str, int]

# From Linux's sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_NETLINK_HEADER = struct.Struct("=IHH8x")
_SOCK_DIAG_RESPONSE = struct.Struct("=4xH10xxB62xI")
_ANY_COOKIE = b"\xff" * 8

_LOOPBACK = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\])(?::\d+)?", re.IGNORECASE)


def get_rejection_reason(host: str, headers: Mapping[str, str], *, allow_navigation: bool = False) -> str:
    """Return why a request for `host` must be rejected, or "" if it is allowed.

    A web page cannot forge the headers checked here. With `allow_navigation`, it may link to this server.
    """
    if not _LOOPBACK.fullmatch(host):
        return f"the host {host!r} is not this machine"
    own_origin = f"http://{host}"
    origin = headers.get("origin", own_origin)
    if origin != own_origin:
        return f"requests from the origin {origin!r} are not allowed"
    if headers.get("sec-fetch-site") == "cross-site" and not allow_navigation:
        return "requests from web pages are not allowed"
    return ""


def is_own_account(peer: Address, local: Address) -> bool:
    """Return True if the socket that connects `peer` to `local` belongs to this process's account or to root."""
    uid = get_peer_uid(peer, local)
    if uid is None:
        return is_own_process_socket(peer, local)
    # Root already has full access, and port forwarders run as root.
    return uid in (os.getuid(), 0)


def get_peer_uid(peer: Address, local: Address) -> int | None:
    """Return the uid of the socket that connects `peer` to `local`, or None if it is unknown, as outside Linux.

    Only an established socket counts, since a closed one is reported as root's.
    """
    if sys.platform != "linux":
        return None
    socket_id = struct.pack("!HH16s16s4x", peer[1], local[1], socket.inet_aton(peer[0]), socket.inet_aton(local[0]))
    query = struct.pack("=BB2xI", socket.AF_INET, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED) + socket_id + _ANY_COOKIE
    header = _NETLINK_HEADER.pack(_NETLINK_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with (
        suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink_socket,
    ):
        netlink_socket.send(header + query)
        message_type, tcp_state, uid = _SOCK_DIAG_RESPONSE.unpack_from(netlink_socket.recv(4096, socket.MSG_DONTWAIT))
        if message_type == _SOCK_DIAG_BY_FAMILY and tcp_state == _TCP_ESTABLISHED:
            return int(uid)
    return None


def is_own_process_socket(peer: Address, local: Address) -> bool:
    """Return True if a process of this account has a TCP connection from `peer` to `local`."""
    import psutil

    username = psutil.Process().username()
    for process in psutil.process_iter(["username"]):
        if process.info["username"] != username:
            continue
        with suppress(psutil.Error):
            for connection in process.net_connections("tcp"):
                addresses = [address for address in (connection.laddr, connection.raddr) if address]
                if [(address.ip.removeprefix("::ffff:"), address.port) for address in addresses] == [peer, local]:
                    return True
    return False
