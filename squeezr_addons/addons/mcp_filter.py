"""The `McpFilter` addon, which removes the tool definitions of blocked MCP servers from model calls."""

from squeezr_addons.addons.request_pipeline import RequestStage
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.services import Services


class McpFilter(RequestStage):
    """Runs after `CacheBarrier`, because only a definition that the provider has not seen may be removed.

    Options: `compression.mcp_block_servers` and `compression.mcp_allow_servers`.
    """

    def __init__(self, services: Services) -> None:
        self._engine = services.engine

    def process_turn(self, turn: Turn) -> None:
        self._engine.filter_mcp_tools(turn)
