"""The endpoints for conversations, request search, plan quota and unused definitions. All need the control token."""

import os
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from squeezr_addons.accounting import conversations
from squeezr_addons.accounting.conversations import Conversation
from squeezr_addons.accounting.models import Origin, Outcome
from squeezr_addons.services import Services, resolve_policy
from squeezr_addons.store.store import Store
from squeezr_addons.store.usage_tables import SearchFilter
from squeezr_addons.web import reports
from squeezr_addons.web.endpoints import (
    PageQuery,
    build_json_response,
    get_services,
    parse_body,
    parse_query,
    parse_record_id,
    require_token,
)

type _Text = Annotated[str, Meta(max_length=200)]


class _SearchQuery(PageQuery):
    q: _Text = ""
    project: _Text = ""
    conversation: _Text = ""
    tool: _Text = ""
    outcome: Outcome | None = None


class _CompactionUpdate(Struct, forbid_unknown_fields=True):
    enabled: bool


def search_requests(request: Request) -> Response:
    store = _get_authorized_store(request)
    query = parse_query(request, _SearchQuery)
    search = SearchFilter(tuple(query.q.split()), None, query.conversation, query.tool, query.outcome or "")
    return build_json_response(reports.build_search_report(store, search, query.project, query.limit, query.before))


def list_search_filters(request: Request) -> Response:
    return build_json_response(reports.build_filters_report(_get_authorized_store(request)))


def get_compaction(request: Request) -> Response:
    report = reports.build_compaction_report(_get_authorized_store(request), parse_record_id(request))
    if report is None:
        raise HTTPException(404, "there is no such request, or it made no compaction")
    return build_json_response(report)


def list_conversations(request: Request) -> Response:
    store = _get_authorized_store(request)
    query = parse_query(request, PageQuery)
    rows = reports.build_conversation_list(store, query.limit, query.before)
    for row in rows:
        _add_compaction_off_reason(get_services(request), row)
    return build_json_response({"conversations": rows})


def get_conversation(request: Request) -> Response:
    store = _get_authorized_store(request)
    report = reports.build_conversation_report(store, _require_conversation(store, request))
    _add_compaction_off_reason(get_services(request), report)
    return build_json_response(report)


async def update_compaction(request: Request) -> Response:
    store = _get_authorized_store(request)
    update = await parse_body(request, _CompactionUpdate)
    conversation = await run_in_threadpool(_require_conversation, store, request)
    await run_in_threadpool(conversations.set_compaction_enabled, store, conversation, is_enabled=update.enabled)
    return build_json_response({"enabled": update.enabled})


def get_quota(request: Request) -> Response:
    return build_json_response({"quota": reports.build_quota_report(_get_authorized_store(request))})


def list_unused_definitions(request: Request) -> Response:
    return build_json_response({"unused": reports.build_unused_report(_get_authorized_store(request))})


def _add_compaction_off_reason(services: Services, report: reports.Report) -> None:
    """Add to a conversation's `report`, and to its subagents', the current setting that overrides its switch."""
    store = services.store
    conversation = conversations.load_conversation(store, report["id"])
    origin = conversation.origin if conversation else Origin()
    route = store.routes.get_route(origin.route) if origin.route else None
    variables = route.variables if route else {}
    project = Path(origin.project) if os.path.isdir(origin.project) else None
    settings = services.settings.get_settings(project, variables)
    policy = resolve_policy(settings, store.overrides.get_overrides(), variables, store)
    report["compaction_off_reason"] = policy.compaction_off_reason or None
    for subagent in report["subagents"]:
        _add_compaction_off_reason(services, subagent)


def _get_authorized_store(request: Request) -> Store:
    require_token(request)
    return get_services(request).store


def _require_conversation(store: Store, request: Request) -> Conversation:
    conversation = conversations.load_conversation(store, request.path_params["id"])
    if conversation is None:
        raise HTTPException(404, "there is no such conversation, or it is no longer kept")
    return conversation


ROUTES = [
    Route("/squeezr/search", search_requests),
    Route("/squeezr/search/filters", list_search_filters),
    Route("/squeezr/requests/{id}/compaction", get_compaction),
    Route("/squeezr/conversations", list_conversations),
    Route("/squeezr/conversations/{id}", get_conversation),
    Route("/squeezr/conversations/{id}/compaction", update_compaction, methods=["POST"]),
    Route("/squeezr/quota", get_quota),
    Route("/squeezr/unused", list_unused_definitions),
]
