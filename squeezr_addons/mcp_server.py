"""Squeezr's own MCP server and its tools, served over stdio or HTTP."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import anyio
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from squeezr_addons import __version__
from squeezr_addons.accounting.models import EXPANDS_TECHNIQUE, Period
from squeezr_addons.accounting.session_notes import describe_waste_patterns
from squeezr_addons.accounting.usage_store import UsageStatistics, UsageStore
from squeezr_addons.compression.markers import MARKER_PREFIX
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.config.loader import load_settings, redact_settings
from squeezr_addons.config.schema import Mode
from squeezr_addons.conversation import expand
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service import control, updates
from squeezr_addons.service.runtime import find_running_proxy
from squeezr_addons.service.status import get_status
from squeezr_addons.store.store import Store

type ToolArguments = Mapping[str, Any]

# Cline truncates a result at 8,000 characters, after escaping it as JSON.
_CLINE_PAGE_LENGTH = 6000
_MODES = get_args(Mode)
_STATS_FIELDS = ("requests", "tokens_saved", "saved_pct", "net_usd", "net_pct", "hit_pct", "expands", "binding_errors")


@dataclass(frozen=True, slots=True)
class ToolContext:
    home: Path
    store: Store
    working_directory: Path | None = None
    """The directory in which the client started this server. None over HTTP."""
    page_length: int = expand.MAX_PAGE_LENGTH

    def get_project_directory(self) -> str:
        """Return the directory under which the caller's usage is recorded.

        Some clients start their servers in an unrelated directory. If `working_directory` has no recent record, this
        is the project of the latest record.
        """
        projects = [record.origin.project for record in UsageStatistics(self.store).list_recent_records()]
        if projects and str(self.working_directory) not in projects:
            return projects[0]
        return str(self.working_directory or "")


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    handler: Callable[[ToolContext, ToolArguments], str]
    is_read_only: bool = False
    """True if the tool changes nothing and contacts no external service."""
    schema: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})


def _build_single_property_schema(name: str, *, is_required: bool = True, **property_schema: Any) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object", "properties": {name: property_schema}}
    if is_required:
        schema["required"] = [name]
    return schema


def _dump_compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _expand_original(context: ToolContext, arguments: ToolArguments) -> str:
    """Return the original that `arguments` select.

    The proxy records the cost of an expand result when it forwards it. If the project uses the hook instead, only this
    server sees the result, so the cost is recorded here.
    """
    text = expand.build_expand_result(context.store.originals, arguments, context.page_length)
    project = str(context.working_directory)
    records = UsageStatistics(context.store).list_recent_records()
    latest_record = next((record for record in records if record.origin.project == project), None)
    if latest_record and latest_record.purpose == "hook":
        saved_tokens = {EXPANDS_TECHNIQUE: -count_tokens(text)}
        usage_store = UsageStore(context.store)
        usage_store.record_result("hook", latest_record.origin, expand.EXPAND_TOOL.name, 0, saved_tokens, expands=1)
    return text


def _get_status(context: ToolContext, _: ToolArguments) -> str:
    return _dump_compact_json(get_status(context.home))


def _get_stats(context: ToolContext, _: ToolArguments) -> str:
    periods = {"session": Period("session"), "today": Period("day"), "all time": Period("all")}
    stats = {}
    for label, period in periods.items():
        totals = UsageStatistics(context.store).get_summary(period).totals
        stats[label] = {name: round(getattr(totals, name), 2) for name in _STATS_FIELDS}
    return _dump_compact_json(stats)


def _get_config(context: ToolContext, _: ToolArguments) -> str:
    settings = load_settings(context.home, context.working_directory)
    return _dump_compact_json(redact_settings(settings))


def _get_waste_patterns(context: ToolContext, _: ToolArguments) -> str:
    descriptions = describe_waste_patterns(context.store, context.get_project_directory())
    return "\n".join(descriptions) or "No wasteful pattern was found."


def _set_mode(context: ToolContext, arguments: ToolArguments) -> str:
    mode = arguments.get("mode")
    if mode not in _MODES:
        raise SqueezrError(f"mode must be one of {', '.join(_MODES)}, got {mode!r:.40}")
    context.store.overrides.update_overrides(mode=mode)
    return f"New results get the mode {mode}. Stored rewrites do not change."


def _set_project(context: ToolContext, arguments: ToolArguments) -> str:
    name = arguments.get("project")
    if not isinstance(name, str):
        raise SqueezrError(f"project must be a string, got {name!r:.40}")
    directory = context.get_project_directory()
    UsageStore(context.store).set_project_name(directory, name)
    return f"This project's usage is booked to {UsageStatistics(context.store).get_project_name(directory)}."


def _set_bypass(context: ToolContext, arguments: ToolArguments) -> str:
    is_enabled = arguments.get("enabled")
    if not isinstance(is_enabled, bool | None):
        raise SqueezrError(f"enabled must be true or false, got {is_enabled!r:.40}")
    if is_enabled is None:
        is_enabled = not context.store.overrides.get_overrides().bypass
    overrides = context.store.overrides.update_overrides(bypass=is_enabled)
    return f"Bypass is {'on' if overrides.bypass else 'off'}."


def _stop_proxy(context: ToolContext, _: ToolArguments) -> str:
    runtime = find_running_proxy(context.home)
    if not runtime:
        return "The proxy is not running."
    control.send_control_request(context.home, runtime, "stop")
    return "The proxy is stopping. Clients that use it fail until `squeezr start`."


def _check_updates(_context: ToolContext, _arguments: ToolArguments) -> str:
    return updates.check_updates().message


def _install_update(context: ToolContext, _: ToolArguments) -> str:
    origin = updates.get_package_origin()
    update = updates.check_updates(origin)
    if update.available is False:
        return update.message
    updates.install_update(origin)
    runtime = find_running_proxy(context.home)
    if not runtime:
        return f"Installed from {update.source}."
    control.send_control_request(context.home, runtime, "restart")
    return f"Installed from {update.source}. The proxy is restarting."


EXPAND_MCP_TOOL = Tool(
    expand.EXPAND_TOOL.name,
    expand.EXPAND_TOOL.description,
    _expand_original,
    is_read_only=True,
    schema=expand.EXPAND_TOOL.schema,
)
# The descriptions are short because some clients send every tool definition with every request.
TOOLS = (
    EXPAND_MCP_TOOL,
    Tool("squeezr_status", "Proxy state.", _get_status, is_read_only=True),
    Tool("squeezr_stats", "Savings so far.", _get_stats, is_read_only=True),
    Tool("squeezr_config", "Current settings.", _get_config, is_read_only=True),
    Tool("squeezr_habits", "Wasteful patterns.", _get_waste_patterns, is_read_only=True),
    Tool(
        "squeezr_set_mode",
        "Set compression mode.",
        _set_mode,
        schema=_build_single_property_schema("mode", type="string", enum=_MODES),
    ),
    Tool(
        "squeezr_set_project",
        "Name this project in stats; empty resets.",
        _set_project,
        schema=_build_single_property_schema("project", type="string"),
    ),
    Tool(
        "squeezr_bypass",
        "Pause compression; omit to toggle.",
        _set_bypass,
        schema=_build_single_property_schema("enabled", is_required=False, type="boolean"),
    ),
    Tool("squeezr_stop", "Stop the proxy, cutting off its clients.", _stop_proxy),
    Tool("squeezr_check_updates", "Check for an update.", _check_updates),
    Tool("squeezr_update", "Update and restart.", _install_update),
)


def build_server(tool_context: ToolContext, tools: Sequence[Tool] = TOOLS) -> Server[Any]:
    tools_by_name = {tool.name: tool for tool in tools}

    async def list_tools(_context: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_build_tool_definition(tool) for tool in tools])

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        tool = tools_by_name.get(params.name)
        if tool is None:
            return _build_text_result(f"no tool {params.name!r}", is_error=True)
        call_context = tool_context
        client_params = context.session.client_params
        if client_params and client_params.client_info.name.startswith("@cline/"):
            call_context = replace(tool_context, page_length=_CLINE_PAGE_LENGTH)
        try:
            return await anyio.to_thread.run_sync(_run_tool, tool, call_context, params.arguments or {})
        except SqueezrError as error:
            return _build_text_result(str(error), is_error=True)

    return Server("squeezr", version=__version__, on_list_tools=list_tools, on_call_tool=call_tool)


def serve_stdio(home: Path, *, expand_only: bool, handshake_only: bool = False) -> None:
    """Serve on stdin and stdout until the client disconnects. With `expand_only`, offer only the expand tool.

    With `handshake_only`, a `server/discover` request fails, and does not make a later `initialize` fail.
    """
    tools = (EXPAND_MCP_TOOL,) if expand_only else TOOLS
    server = build_server(ToolContext(home, Store(home), Path.cwd()), tools)

    async def run_server() -> None:
        async with stdio_server() as (read_stream, write_stream):
            options = server.create_initialization_options()
            if handshake_only:
                await serve_loop(server, read_stream, write_stream, lifespan_state={}, init_options=options)
            else:
                await server.run(read_stream, write_stream, options)

    anyio.run(run_server)


async def handle_http_request(home: Path, store: Store, scope: Scope, receive: Receive, send: Send) -> None:
    """Serve one ASGI request. No session is kept, so that a restart of the proxy does not affect clients."""
    manager = StreamableHTTPSessionManager(build_server(ToolContext(home, store)), json_response=True, stateless=True)
    async with manager.run():
        await manager.handle_request(scope, receive, send)


def _run_tool(tool: Tool, tool_context: ToolContext, arguments: ToolArguments) -> types.CallToolResult:
    if tool is EXPAND_MCP_TOOL:
        image = expand.get_original_image(tool_context.store.originals, arguments)
        if image:
            mime_type, data = image
            # The marker tells the proxy that this is an expand result, whatever text the client adds.
            heading = types.TextContent(text=f"{MARKER_PREFIX}original {arguments['id']}]")
            return types.CallToolResult(content=[heading, types.ImageContent(mime_type=mime_type, data=data)])
    return _build_text_result(tool.handler(tool_context, arguments))


def _build_tool_definition(tool: Tool) -> types.Tool:
    # Without these hints, clients treat a tool as destructive and open-world.
    read_only_annotations = types.ToolAnnotations(read_only_hint=True, destructive_hint=False, open_world_hint=False)
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.schema,
        annotations=read_only_annotations if tool.is_read_only else None,
        # Claude Code would otherwise hide the tool behind its tool search.
        _meta={"anthropic/alwaysLoad": True} if tool is EXPAND_MCP_TOOL else None,
    )


def _build_text_result(text: str, *, is_error: bool = False) -> types.CallToolResult:
    # The SDK cannot send a lone surrogate.
    content = types.TextContent(text=text.encode(errors="backslashreplace").decode())
    return types.CallToolResult(content=[content], is_error=is_error)
