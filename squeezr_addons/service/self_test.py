"""The checks that run when the proxy starts and in `squeezr doctor`. Each returns problems with their remedies."""

from pathlib import Path
from typing import Any

from squeezr_addons import rawjson
from squeezr_addons.config.schema import CompressionSettings, Settings
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.conversation.models import Policy
from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols import anthropic
from squeezr_addons.service.runtime import Installation
from squeezr_addons.store.store import Store

_SAMPLE_FILE = "\n".join(f"{n}\tlimit_{n} = measure(samples[{n}], tolerance={n * 3})" for n in range(1, 41))

UNWRITABLE_MESSAGE = "Nothing new can be rewritten"


def run_self_test(home: Path, store: Store, port: int) -> list[str]:
    try:
        return [*check_pipeline(), *check_store(store), *check_setup(home, store, port)]
    except SqueezrError as error:
        return [str(error)]


def check_pipeline() -> list[str]:
    """Check, in an in-memory store, that a repeated file read is compressed and that its original is stored."""
    store = Store(None)
    policy = Policy(Settings(CompressionSettings(mode="lossless")), can_handle_unknown_tool=True)
    messages: list[Any] = [{"role": "user", "content": "Read it twice."}]
    for call_id in ("first", "second"):
        call = {"type": "tool_use", "id": call_id, "name": "Read", "input": {"file_path": "limits.py"}}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": _SAMPLE_FILE}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    body = rawjson.encode_json({"model": "claude-sonnet-4-6", "messages": messages})
    try:
        turn = Engine(store).prepare_turn(anthropic.parse_request(body), policy)
        forwarded_body = (turn and turn.render_body()) or body
        stored_original = store.originals.get_text(store.originals.compute_id(_SAMPLE_FILE))
        if forwarded_body.count(b"limit_20 ") == 1 and stored_original == _SAMPLE_FILE:
            return []
        reason = "a repeated read was not compressed"
    except Exception as error:  # any exception is a failure to report
        reason = repr(error)
    return [f"The pipeline is broken: {reason}. Install Squeezr again with `squeezr update --force`."]


def check_store(store: Store) -> list[str]:
    try:
        store.database.set_meta("self-test", 1)
    except SqueezrError as error:
        return [f"{UNWRITABLE_MESSAGE}: {error}. Check that directory's permissions and free space."]
    return []


def check_setup(home: Path, store: Store, port: int) -> list[str]:
    """Check that the clients are still configured as setup left them, for a proxy on `port`."""
    installation = Installation(home)
    if not installation.routes:
        return []
    from squeezr_addons.edits.journal import Journal
    from squeezr_addons.edits.operations import FileEdit

    problems = [f"setup.json has the credentials in {name}." for name in installation.list_credential_variables()]
    if installation.port != port:
        problems.append(f"Clients are pointed at port {installation.port}, and the proxy's port is {port}.")
    for client_name, route_id in installation.routes.items():
        if not store.routes.get_route(route_id):
            problems.append(f"The route of {client_name} is missing.")
    journal = Journal(home)
    entries = journal.list_entries(lambda owner: owner == "setup")
    file_edits = [entry.edit for entry in entries if isinstance(entry.edit, FileEdit)]
    for path in dict.fromkeys(edit.target for edit in journal.list_pending_edits(file_edits)):
        problems.append(f"{path} is missing a Squeezr setting.")
    return [f"{problem} `squeezr setup` fixes that." for problem in problems] + journal.errors
