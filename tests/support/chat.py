"""A client's side of a conversation, run through the real engine and store with no network."""

import copy
import itertools
import json
import re

from squeezr_addons.config.schema import CompressionSettings, Settings
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.conversation.models import Policy
from squeezr_addons.protocols import anthropic
from squeezr_addons.store.store import Store
from tests.support.model import get_result_texts, make_text_block, make_tool_call, sign_request
from tests.support.stores import open_separate_store

_id_counter = itertools.count()


def make_source_lines(count, name="total"):
    """Return `count` distinct lines of code."""
    return [f"    {name}_{n} = compute_{name}(records[{n}], factor={n * 7})" for n in range(1, count + 1)]


def number_lines(lines, first_number=1):
    return "\n".join(f"{number}\t{line}" for number, line in enumerate(lines, first_number))


def extract_original_id(text):
    return re.findall(r"; id (\d+)\]", text)[-1]


def make_policy(**options):
    """Return a Policy. Each of `options` is a field of `Policy` or a key of the [compression] section."""
    policy_options = {key: options.pop(key) for key in list(options) if key in Policy.__slots__}
    return Policy(
        **{"settings": Settings(CompressionSettings(**options)), "can_handle_unknown_tool": True} | policy_options
    )


def make_tool(name, description="A tool."):
    return {"name": name, "description": description, "input_schema": {"type": "object"}}


class Chat:
    def __init__(self, home=None, first_prompt="Fix the bug.", *, engine=None, thinking=True):
        self.home = home
        self.engine = engine or Engine(Store(home))
        self.thinking = thinking
        self.policy = make_policy(mode="lossless")
        self.fields = {
            "model": "claude-sonnet-4-6",
            "system": "You write code.",
            "tools": [make_tool("Read"), make_tool("Bash")],
        }
        self.messages = [{"role": "user", "content": first_prompt}]
        self.sent = []

    def restart_engine(self):
        self.engine = Engine(open_separate_store(self.home))

    def fork_conversation(self, length=None):
        fork = copy.copy(self)
        fork.messages = copy.deepcopy(self.messages[:length])
        fork.fields = copy.deepcopy(self.fields)
        fork.sent = []
        return fork

    def build_request(self):
        return copy.deepcopy(self.fields | {"messages": self.messages})

    def send_request(self):
        """Return the request as the provider gets it."""
        body = json.dumps(self.build_request()).encode()
        self.turn = self.engine.prepare_turn(anthropic.parse_request(body), self.policy)
        self.sent.append(json.loads((self.turn and self.turn.render_body()) or body))
        return self.sent[-1]

    def add_response(self, *content, proxied=True):
        """Send the history, and add the model's response with `content` to it."""
        signature, self.has_valid_signatures = sign_request(self.send_request() if proxied else self.build_request())
        thinking_block = {"type": "thinking", "thinking": "", "signature": f"{signature}.{next(_id_counter)}"}
        message = {"role": "assistant", "content": [thinking_block, *content] if self.thinking else list(content)}
        if proxied and self.turn:
            response = anthropic.MessagesResponse()
            usage = {
                "input_tokens": len(json.dumps(self.sent[-1])) // 4,
                "output_tokens": len(json.dumps(message)) // 4,
            }
            response.read_event(message | {"type": "message", "usage": usage})
            self.turn.record_response_blocks(response.blocks)
            self.turn.record_completion(response)
        self.messages.append(message)

    def add_tool_call(self, name, arguments, output, *, proxied=True, **result_fields):
        """Add a tool call and its result to the history. The result is not sent yet."""
        call_id = f"toolu_{next(_id_counter)}"
        self.add_response(make_tool_call(call_id, name) | {"input": arguments}, proxied=proxied)
        block = {"type": "tool_result", "tool_use_id": call_id, "content": output, **result_fields}
        self.messages.append({"role": "user", "content": [block]})

    def send_tool_result(self, name, arguments, output, **result_fields):
        """Add a tool call, send its result, and return that result's text as the model receives it."""
        self.add_tool_call(name, arguments, output, **result_fields)
        return get_result_texts(self.send_request())[-1]

    def read_file(self, path, lines, first_number=1):
        return self.send_tool_result("Read", {"file_path": path}, number_lines(lines, first_number))

    def run_command(self, command, output, **result_fields):
        return self.send_tool_result("Bash", {"command": command}, output, **result_fields)

    def add_user_turn(self, text="Go on."):
        self.add_response(make_text_block("Done."))
        self.messages.append({"role": "user", "content": text})
