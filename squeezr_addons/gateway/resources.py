"""Routing of resources and subscriptions across servers. URIs are never renamed."""

import asyncio
import base64
import logging
from collections.abc import Sequence

from squeezr_addons import rawjson
from squeezr_addons.gateway.catalog import merge_pages
from squeezr_addons.gateway.jsonrpc import (
    INVALID_PARAMS,
    SUBSCRIPTION_KEY,
    Emit,
    Message,
    RpcError,
    as_list,
    as_object,
    build_message,
    get_raw_items,
    merge_objects,
)
from squeezr_addons.gateway.upstream import Upstream
from squeezr_addons.rawjson import Json

LIST_RESULT_KEYS = {
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "tasks/list": "tasks",
}

logger = logging.getLogger(__name__)


class ResourceRouter:
    """Merges the servers' resource lists, and remembers which server listed each URI and URI template."""

    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self._upstreams = upstreams
        self._upstreams_by_uri: dict[str, Upstream] = {}
        self._upstreams_by_prefix: dict[str, Upstream] = {}

    async def list_page(self, request: Message, upstreams: Sequence[Upstream]) -> Message:
        """Return the merged next page of those `upstreams` that have one. The gateway's cursor encodes theirs."""
        key = LIST_RESULT_KEYS[request.method]
        cursors = _decode_cursor(request.params.get("cursor"))
        if cursors is None:
            cursors = {}
        else:
            upstreams = [upstream for upstream in upstreams if upstream.name in cursors]
        pages = await asyncio.gather(
            *(_fetch_page(upstream, request, cursors.get(upstream.name)) for upstream in upstreams)
        )
        next_cursors = {}
        for upstream, page in zip(upstreams, pages, strict=True):
            self._register_resources(upstream, as_list(page.result.get(key)))
            if page.result.get("nextCursor"):
                next_cursors[upstream.name] = page.result["nextCursor"]
        items = [item for page in pages for item in get_raw_items(page, key)]
        return merge_pages(pages, key, items, _encode_cursor(next_cursors))

    def find_upstreams(self, uri: str) -> list[Upstream]:
        """Return the server that listed `uri`, or else all that have resources, matching templates first."""
        if uri in self._upstreams_by_uri:
            return [self._upstreams_by_uri[uri]]
        prefixes = sorted(self._upstreams_by_prefix, reverse=True)
        candidates = [self._upstreams_by_prefix[prefix] for prefix in prefixes if uri.startswith(prefix)]
        candidates += [upstream for upstream in self._upstreams if upstream.has_capability("resources")]
        return list(dict.fromkeys(candidates))

    def _register_resources(self, upstream: Upstream, items: list[Json]) -> None:
        for item in map(as_object, items):
            self._upstreams_by_uri.setdefault(str(item.get("uri")), upstream)
            if "uriTemplate" in item:
                prefix = str(item["uriTemplate"]).partition("{")[0]
                self._upstreams_by_prefix.setdefault(prefix, upstream)


async def relay_subscription(request: Message, upstreams: Sequence[Upstream], emit: Emit) -> Message:
    """Relay the `subscriptions/listen` `request` to all `upstreams`, and return its response when all have ended.

    The client gets one acknowledgement, with every notification type that a server accepted. Notifications are
    buffered until then.
    """
    accepted_by_server: dict[str, dict[str, Json]] = {}
    buffered_notifications: list[Message] = []
    meta = {SUBSCRIPTION_KEY: request.id}

    def is_acknowledged() -> bool:
        return len(accepted_by_server) == len(upstreams)

    def record_acknowledgement(upstream: Upstream, notification_types: dict[str, Json]) -> None:
        if upstream.name in accepted_by_server:
            return
        accepted_by_server[upstream.name] = notification_types
        if is_acknowledged():
            params = {"notifications": merge_objects(list(accepted_by_server.values())), "_meta": meta}
            emit(build_message(method="notifications/subscriptions/acknowledged", params=params))
            for notification in buffered_notifications:
                emit(notification)

    async def listen_to_upstream(upstream: Upstream) -> None:
        def forward_notification(notification: Message) -> None:
            if notification.method.endswith("/acknowledged"):
                record_acknowledgement(upstream, as_object(notification.params.get("notifications")))
                return
            upstream.on_notification(notification)
            notification = notification.with_edits((("params", "_meta", SUBSCRIPTION_KEY), request.fields["id"]))
            if is_acknowledged():
                emit(notification)
            else:
                buffered_notifications.append(notification)

        try:
            await upstream.send_request(request, forward_notification)
        except RpcError as error:
            logger.warning("%s", error)
        record_acknowledgement(upstream, {})

    await asyncio.gather(*map(listen_to_upstream, upstreams))
    return build_message(result={"_meta": meta})


async def _fetch_page(upstream: Upstream, request: Message, cursor: Json) -> Message:
    """Return the page of `upstream` at `cursor`, or an error response if the server fails."""
    if cursor:
        request = request.with_edits((("params", "cursor"), rawjson.encode_json(cursor)))
    try:
        return await upstream.send_request(request)
    except RpcError as error:
        logger.warning("%s", error)
        return error.to_response()


def _encode_cursor(cursors_by_server: dict[str, Json]) -> str | None:
    if not cursors_by_server:
        return None
    return base64.urlsafe_b64encode(rawjson.encode_json(cursors_by_server)).decode()


def _decode_cursor(cursor: Json) -> dict[str, Json] | None:
    """Return the servers' cursors in the gateway's `cursor`, by server name, or None for the first page."""
    if not cursor:
        return None
    try:
        return dict(rawjson.decode_json(base64.urlsafe_b64decode(cursor)))
    except (ValueError, TypeError):
        raise RpcError(f"cursor {cursor!r:.40} was not issued by this gateway", INVALID_PARAMS) from None
