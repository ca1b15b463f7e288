"""Handles the messages of `squeezr-hook`, which a client runs after a tool call.

A response contains only the tool's output: no decision, command or status. Each output is compressed in isolation,
so it has no back-reference to text that the context may have lost.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from squeezr_addons import rawjson
from squeezr_addons.accounting.conversations import label_call
from squeezr_addons.accounting.models import Origin
from squeezr_addons.accounting.usage_store import UsageStore
from squeezr_addons.clients.base import Client
from squeezr_addons.clients.registry import CLIENTS_BY_KEY
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.config.loader import SettingsCache
from squeezr_addons.conversation.tool_results import build_standalone_rewrite
from squeezr_addons.rawjson import Json
from squeezr_addons.services import resolve_policy
from squeezr_addons.store.store import Store

_ROUTE_URL_PATTERN = re.compile(r"http://127\.0\.0\.1:\d+/r/(\w+)")


def handle_hook_message(message: bytes, settings_cache: SettingsCache, store: Store) -> bytes:
    """Return the JSON response for the client, or empty bytes to leave the output unchanged.

    `message` comes from `hook.encode_hook_message`. Raises KeyError if it names a client that has no hook.
    """
    header, _, body = message.rpartition(b"\0")
    client_key, working_directory, *assignments = os.fsdecode(header).split("\0")
    event = rawjson.decode_json(body)
    variables = dict(assignment.split("=", 1) for assignment in assignments)
    client = CLIENTS_BY_KEY[client_key]
    if client.handle_hook_event is None:
        raise KeyError(client_key)
    if _is_proxied(client, variables, store):
        # The proxy sees the whole conversation, so it compresses the unchanged output better.
        return b""

    squeezr_variables = {name: value for name, value in variables.items() if name.startswith("SQUEEZR_")}
    settings = settings_cache.get_settings(Path(working_directory), squeezr_variables)
    policy = resolve_policy(settings, store.overrides.get_overrides(), variables, store)
    if event.get("agent_id"):  # a subagent may not have the expand tool
        compression = replace(settings.compression, mode="lossless")
        policy = dataclasses.replace(policy, settings=replace(settings, compression=compression))

    def compress_output(tool_name: str, arguments: Json, output: str, is_error: bool) -> str:
        call = classify_call(tool_name, arguments)
        rewrite = build_standalone_rewrite(output, call, store, policy, is_error=is_error)
        if not rewrite:
            return output
        origin = Origin(client.name, working_directory)
        label = label_call(tool_name, arguments)
        label.rewrite = rewrite
        UsageStore(store).record_result(
            "hook", origin, tool_name, rewrite.tokens_before, rewrite.saved_tokens, label=label
        )
        return rewrite.texts[0]

    response = client.handle_hook_event(event, compress_output)
    return rawjson.encode_json(response) if response else b""


def _is_proxied(client: Client, variables: Mapping[str, str], store: Store) -> bool:
    """Return True if `variables` set the base URL of `client` to a route in `store`."""
    match = _ROUTE_URL_PATTERN.match(variables.get(client.hook_base_url_variable, ""))
    return match is not None and store.routes.get_route(match[1]) is not None
