"""The `Compression` addon, which makes the new content of each model call smaller."""

import dataclasses
from concurrent.futures import Executor

import msgspec
from mitmproxy import http

from squeezr_addons.addons.context import call_after_response, get_flow_context
from squeezr_addons.addons.request_pipeline import RequestStage
from squeezr_addons.addons.stats import get_request_origin
from squeezr_addons.addons.upstream_proxy import find_upstream_proxy
from squeezr_addons.compression.formatters.rules import compile_shapes
from squeezr_addons.compression.tokenizer import get_encoding
from squeezr_addons.conversation.models import Policy
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.protocols import anthropic
from squeezr_addons.protocols.models import Request
from squeezr_addons.services import Services
from squeezr_addons.tls.authority import get_upstream_bundle_path

NATIVE_COMPACTION_BETA = "compact-2026-01-12"

_BETA_HEADER = "anthropic-beta"


class Compression(RequestStage):
    """The last request stage: rewrites new definitions, tool results and skill texts, and compacts old history.

    Options: the `[compression]` and `[ai]` settings, and the AI and native-compact overrides.
    """

    def __init__(self, services: Services, workers: Executor) -> None:
        self._services = services
        self._workers = workers

    def adjust_policy(self, flow: http.HTTPFlow, request: Request, policy: Policy) -> Policy:
        if request.json_tools:  # the provider parses their results, so those must stay valid JSON
            policy = _add_skipped_tools(policy, request.json_tools)
        if get_flow_context(flow).overrides.is_ai_enabled(policy.settings):
            policy = self._add_ai_compressor(policy, flow, request.model)
        return policy

    def process_turn(self, turn: Turn) -> None:
        self._services.engine.compress_new_blocks(turn)

    def running(self) -> None:
        self._workers.submit(_preload_compressors)

    def request(self, flow: http.HTTPFlow) -> None:
        """Request Anthropic's server-side compaction beta, if the native-compact override is on."""
        context = get_flow_context(flow)
        if not context.overrides.native_compact or context.api is not anthropic.API:
            return
        if context.turn and context.turn.policy.can_edit_beyond_results:
            _add_beta(flow.request.headers, NATIVE_COMPACTION_BETA)

    def response(self, flow: http.HTTPFlow) -> None:
        turn = get_flow_context(flow).turn
        if turn:
            call_after_response(lambda: self._workers.submit(self._services.engine.prefetch_line_index, turn))

    def _add_ai_compressor(self, policy: Policy, flow: http.HTTPFlow, model: str) -> Policy:
        # Imported lazily, so that the request path does not load the AI layer while it is disabled.
        from squeezr_addons.accounting.ai_costs import create_proxy_compressor
        from squeezr_addons.ai.backends import NetworkConfig

        proxy = find_upstream_proxy(policy.settings.proxy)
        ca_bundle_path = get_upstream_bundle_path(self._services.home)
        network = NetworkConfig(
            flow.request.host,
            proxy.origin if proxy else "",
            proxy.authorization if proxy else "",
            ca_bundle_path if ca_bundle_path.exists() else None,
        )
        origin = get_request_origin(flow)
        compressor = create_proxy_compressor(self._services.store, policy.settings, origin, model, network)
        return dataclasses.replace(policy, ai=compressor)


def _preload_compressors() -> None:
    """Load the tokenizer and compile the formatters' patterns at startup, so that the first request does not wait."""
    get_encoding()
    compile_shapes()


def _add_skipped_tools(policy: Policy, tool_names: tuple[str, ...]) -> Policy:
    compression = policy.settings.compression
    compression = msgspec.structs.replace(compression, skip_tools=(*compression.skip_tools, *tool_names))
    return dataclasses.replace(policy, settings=msgspec.structs.replace(policy.settings, compression=compression))


def _add_beta(headers: http.Headers, beta: str) -> None:
    betas = headers.get(_BETA_HEADER, "")
    if not betas:
        headers[_BETA_HEADER] = beta
    elif beta not in betas:
        headers[_BETA_HEADER] = f"{betas},{beta}"
