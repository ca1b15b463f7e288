"""The tokens of real clients' tool definitions, as received and as sent. The sent count includes the expand tool."""

from tests.support.definitions import (
    CLIENT_COMMANDS,
    capture_tool_definitions,
    count_definition_tokens,
    rewrite_tool_definitions,
)

if __name__ == "__main__":
    for client in CLIENT_COMMANDS:
        tools = capture_tool_definitions(client)
        tokens_before = count_definition_tokens(tools)
        tokens_after = count_definition_tokens(rewrite_tool_definitions(tools))
        print(f"{client}: {tokens_before} -> {tokens_after} tokens, {1 - tokens_after / tokens_before:.1%} fewer")
