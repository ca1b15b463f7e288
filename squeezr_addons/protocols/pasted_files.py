"""Recognizes command output that a client without tools, such as Aider, pastes into a user message."""

import re
from dataclasses import replace

from squeezr_addons.protocols.models import Block, BlockKind

_RUN_COMMAND_PATTERN = re.compile(r"I ran this command:\n\n((?s:.{1,20000}?))\n\nAnd got this output:\n\n")
_SUGGESTED_COMMAND_PATTERN = re.compile(r"^Output from (.+)", re.MULTILINE)
_ACKNOWLEDGEMENTS = (("Ok.",), ("Ok",))


def convert_pasted_output(blocks: list[Block]) -> list[Block]:
    """Return `blocks` with each message of pasted output converted to a tool result.

    The user's own text and file listings arrive in separate messages, which are not converted.
    """
    converted_blocks = list(blocks)
    for index, block in enumerate(blocks):
        if block.kind is not BlockKind.PROMPT or not block.texts:
            continue
        is_acknowledged = index + 1 < len(blocks) and blocks[index + 1].texts in _ACKNOWLEDGEMENTS
        command = _extract_command(block.texts[0], is_acknowledged)
        if not command:
            continue
        converted_blocks[index] = replace(block, kind=BlockKind.RESULT, name="run", arguments={"command": command})
        if is_acknowledged:  # the client wrote the acknowledgement, so the provider has not seen the output yet
            converted_blocks[index + 1] = replace(blocks[index + 1], kind=BlockKind.OTHER, is_from_model=False)
    return converted_blocks


def _extract_command(text: str, is_acknowledged: bool) -> str:
    """Return the command whose output `text` contains, or an empty string."""
    match = _RUN_COMMAND_PATTERN.match(text)
    if match:
        return match[1]
    # Output of commands that the model suggested. A user could type the same prefix, so require the acknowledgement.
    if is_acknowledged and _SUGGESTED_COMMAND_PATTERN.match(text):
        return "\n".join(_SUGGESTED_COMMAND_PATTERN.findall(text))
    return ""
