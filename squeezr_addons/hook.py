"""`squeezr-hook CLIENT HOME`: passes a tool's output to the engine, and prints the response for the client.

This runs after every tool call, so it imports almost nothing; `json` alone would double its run time. The proxy does
the work if it is running. On any error nothing is printed to standard output, and the tool's output is unchanged.
"""

import _blake2
import _socket
import os
import sys

HOOK_PATH = "/squeezr/hook"
MAX_EVENT_BYTES = 16 << 20
_TIMEOUT_SECONDS = 5
_RECEIVE_BYTES = 1 << 16


def main() -> None:
    try:
        client, home = sys.argv[1:]
    except ValueError:
        sys.exit("usage: squeezr-hook CLIENT HOME < EVENT\n`squeezr init` writes this into a client's settings.")
    try:
        event = sys.stdin.buffer.read(MAX_EVENT_BYTES + 1)
        if len(event) > MAX_EVENT_BYTES:
            return
        message = encode_hook_message(client, os.getcwd(), dict(os.environ), event)
        response = _send_to_proxy(home, message)
        if response is None:
            response = _handle_in_process(home, message)
        sys.stdout.buffer.write(response)
    except Exception as error:  # a hook must never fail the tool call
        print(f"squeezr-hook: the output is left as it is: {error}", file=sys.stderr)


def encode_hook_message(client: str, working_directory: str, environment: dict[str, str], event: bytes) -> bytes:
    """Return `client`, `working_directory`, the relevant variables of `environment` and `event`, joined by NUL bytes.

    No path, variable or JSON text can contain a NUL.
    """
    fields = [client, working_directory]
    for name, value in environment.items():
        if name.startswith("SQUEEZR_") or name == "ANTHROPIC_BASE_URL":
            fields.append(f"{name}={value}")
    return b"\0".join([*map(os.fsencode, fields), event])


def _send_to_proxy(home: str, message: bytes) -> bytes | None:
    """Return the body of the proxy's response to `message`, or None if it is unreachable or the status is not 200."""
    connection = _socket.socket()
    try:
        runtime_json = _read_file(home, "runtime.json")
        token = _read_file(home, "token").strip()
        port = _parse_integer_field(runtime_json, b"port")
        head = f"POST {HOOK_PATH} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\ncontent-length: {len(message)}"
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.connect(("127.0.0.1", port))
        if not _verify_listener(connection, port, token):
            return None
        connection.sendall(b"%b\r\nauthorization: Bearer %b\r\n\r\n%b" % (head.encode(), token, message))
        response = b"".join(iter(lambda: connection.recv(_RECEIVE_BYTES), b""))
    except (OSError, ValueError):
        return None
    finally:
        connection.close()
    if not response.startswith(b"HTTP/1.1 200"):
        return None
    return response.partition(b"\r\n\r\n")[2]


def _verify_listener(connection: _socket.socket, port: int, token: bytes) -> bool:
    """Return True if the peer of `connection` proves that it has `token`. Another program may hold a freed `port`."""
    challenge = os.urandom(16).hex().encode()
    connection.sendall(b"GET /squeezr/health?challenge=%b HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n" % challenge)
    response = b""
    while not response.endswith(b"}"):
        chunk = connection.recv(_RECEIVE_BYTES)
        if not chunk or len(response) > _RECEIVE_BYTES:
            return False
        response += chunk
    expected_proof = _blake2.blake2b(b"%d %b" % (port, challenge), key=token).hexdigest()
    return expected_proof.encode() in response


def _read_file(directory: str, name: str) -> bytes:
    with open(os.path.join(directory, name), "rb") as file:
        return file.read()


def _parse_integer_field(json_text: bytes, name: bytes) -> int:
    """Return the integer field `name` of `json_text`, which must not be the last field. Raises ValueError if absent."""
    remainder = json_text.partition(b'"%b":' % name)[2]
    return int(remainder.partition(b",")[0])


def _handle_in_process(home: str, message: bytes) -> bytes:
    if not os.path.isdir(home):  # a session can outlive `squeezr uninstall`
        return b""
    import atexit
    import gc

    # The process ends after this event, so collecting during the imports or at exit would only add time.
    gc.disable()
    atexit.register(gc.freeze)
    from pathlib import Path

    from squeezr_addons.clients.hooks import handle_hook_message
    from squeezr_addons.config.loader import SettingsCache
    from squeezr_addons.store.store import Store

    return handle_hook_message(message, SettingsCache(Path(home)), Store(Path(home)))
