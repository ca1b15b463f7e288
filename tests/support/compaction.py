"""A conversation on a fake clock whose requests are checked as the provider would, for the compaction tests."""

import json
import re

from squeezr_addons.config.schema import CompactionSettings, CompressionSettings, PromptCacheSettings, Settings
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.conversation.expand import build_expand_result
from squeezr_addons.protocols import anthropic
from squeezr_addons.store.store import Store
from tests.support.chat import Chat, make_policy, make_source_lines, make_tool, number_lines
from tests.support.metered import FakeClock
from tests.support.model import flatten_request, get_result_texts, is_extension_of, sign_request
from tests.support.stores import open_separate_store

EXPAND_TOOL = "mcp__squeezr__squeezr_expand"
MARKER = {"type": "ephemeral"}


def make_compaction_policy(keep_tokens=5000, ttl="client", retention="recent", **options):
    """Return a Policy. Each of `options` is a key of the [compression] section or a field of `Policy`."""
    compression = {key: options.pop(key) for key in list(options) if key in CompressionSettings.__struct_fields__}
    settings = Settings(
        CompressionSettings(**compression),
        compaction=CompactionSettings(keep_tokens, retention),
        prompt_cache=PromptCacheSettings(ttl),
    )
    return make_policy(settings=settings, **options)


def list_marker_ttls(request):
    return re.findall(r'"cache_control": \{"type": "ephemeral"(?:, "ttl": "(\w+)")?\}', json.dumps(request))


def assert_valid_request(request):
    """Assert the provider's rules for signatures, call pairing, messages and cache markers."""
    assert sign_request(request)[1]
    assert all(message["content"] for message in request["messages"])
    open_ids = set()
    previous_role = ""
    for role, block in flatten_request(request):
        if role == "assistant" and previous_role != "assistant":
            assert not open_ids
        if block.get("type") == "tool_use":
            open_ids.add(block["id"])
        elif block.get("type") == "tool_result":
            open_ids.remove(block["tool_use_id"])
        elif role == "user":
            assert not open_ids
        previous_role = role
    assert not open_ids
    ttls = list_marker_ttls(request)
    assert len(ttls) <= 4
    assert len(set(ttls)) <= 1


class CompactingChat(Chat):
    """Marks the cache as Claude Code does, and reports usage at four characters per token."""

    def __init__(self, home=None, *, engine=None, thinking=True, first_prompt="Fix the bug.", **options):
        self.clock = engine.store.clock if engine else FakeClock()
        super().__init__(home, first_prompt, engine=engine or Engine(Store(home, self.clock)), thinking=thinking)
        self.policy = make_compaction_policy(**options)
        self.fields["model"] = "claude-opus-5-5"
        self.fields["system"] = [{"type": "text", "text": "You write code.", "cache_control": MARKER}]
        self.fields["tools"].append(make_tool(EXPAND_TOOL))
        self.marked_message = -1
        self.output_tokens = 50
        self.response_count = 0

    def restart_engine(self):
        self.engine = Engine(open_separate_store(self.home, self.clock))

    def build_request(self):
        request = super().build_request()
        message = request["messages"][self.marked_message]
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        message["content"][-1]["cache_control"] = MARKER
        return request

    def add_response(self, *content, proxied=True):
        request = self.send_request() if proxied else self.build_request()
        if proxied:
            assert_valid_request(request)
        self.response_count += 1
        signature = f"{sign_request(request)[0]}.{id(self)}.{self.response_count}"
        thinking = [{"type": "thinking", "thinking": "", "signature": signature}] if self.thinking else []
        message = {"role": "assistant", "content": [*thinking, *content]}
        if proxied and self.turn:
            text = json.dumps(request)
            prompt_tokens = len(text) // 4 + self.output_tokens * text.count('"signature"')
            usage = {"input_tokens": 0, "cache_read_input_tokens": prompt_tokens, "output_tokens": self.output_tokens}
            response = anthropic.MessagesResponse()
            response.read_event(message | {"type": "message", "usage": usage})
            self.turn.record_response_blocks(response.blocks)
            self.turn.record_completion(response)
        self.messages.append(message)
        self.clock.now += 5

    def add_reads(self, count=14, prefix="module", line_count=250):
        """Add `count` reads of about 4,000 tokens each. The default is enough for a compaction."""
        for number in range(count):
            name = f"{prefix}{number}"
            text = number_lines(make_source_lines(line_count, name))
            self.add_tool_call("Read", {"file_path": f"/work/shop/src/{name}.py"}, text)

    def start_turn(self, text="Go on.", pause_seconds=0):
        """End the turn, wait, and return the request that the next prompt makes."""
        self.add_user_turn(text)
        self.clock.now += pause_seconds
        return self.send_request()

    def compact_after_pause(self, text="Go on."):
        request = self.start_turn(text, pause_seconds=7200)
        assert self.turn.history.new_compaction
        assert not is_extension_of(request, self.sent[-2])
        assert_valid_request(request)
        return request

    def expand_original(self, original_id, **arguments):
        return build_expand_result(self.engine.store.originals, {"id": original_id, **arguments})


def get_indexes(request):
    return [text for text in get_result_texts(request) if text.startswith("[squeezr: index of")]


def get_index_id(index):
    return re.search(r"; id (\d+)", index)[1]
