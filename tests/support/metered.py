"""A conversation on a fake clock, with a fake provider that simulates prompt caching and billing."""

import hashlib
import json
from datetime import datetime
from functools import cache

from msgspec.structs import replace

from squeezr_addons.accounting.models import Origin, Period
from squeezr_addons.accounting.recorder import Recorder
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.compression import text_scan
from squeezr_addons.config.schema import KeepaliveSettings
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.protocols.models import ModelResponse, Usage
from squeezr_addons.store.store import Store
from tests.support.chat import Chat, make_policy, make_source_lines
from tests.support.model import flatten_request
from tests.support.stores import open_separate_store

MINUTE = 60
HOUR = 3600
DAY = 86_400
PREFIX_TOKENS = 3000
_count_tokens = cache(text_scan.count_tokens)


class FakeClock:
    def __init__(self, now=None):
        self.now = now or datetime(2027, 1, 13, 9).timestamp()

    def __call__(self):
        return self.now


class BillingMeter:
    """Bills at the prices of Claude Sonnet 4.6. `scale` is the number of provider tokens per local token."""

    def __init__(self, clock, scale=1.0):
        self.clock = clock
        self.scale = scale
        self.thinking_tokens = 50
        self.usd = 0.0
        self._expiry_times = {}

    def count_block_tokens(self, block):
        if block.get("type") == "thinking":
            return self.thinking_tokens
        parts = block.get("content") or [block]
        if isinstance(parts, str):
            parts = [{"text": parts}]
        return 10 + sum(round(self.scale * _count_tokens(part.get("text") or json.dumps(part))) for part in parts)

    def charge_request(self, request, response_blocks=()):
        """Add the cost of `request` and its response to `usd`, and return the usage."""
        digest = hashlib.sha256(request["model"].encode())
        prompt_tokens = PREFIX_TOKENS
        read_tokens = 0
        for _, block in flatten_request(request):
            digest.update(json.dumps(block, sort_keys=True).encode())
            prompt_tokens += self.count_block_tokens(block)
            if self._expiry_times.get(digest.digest(), 0) >= self.clock():
                read_tokens = prompt_tokens
        output_tokens = sum(map(self.count_block_tokens, response_blocks))
        cache_control = request.get("cache_control")
        if not cache_control:
            usage = Usage(uncached=prompt_tokens, output=output_tokens)
        elif cache_control.get("ttl") == "1h":
            self._expiry_times[digest.digest()] = self.clock() + HOUR
            usage = Usage(cache_read=read_tokens, cache_write_long=prompt_tokens - read_tokens, output=output_tokens)
        else:
            self._expiry_times[digest.digest()] = self.clock() + 5 * MINUTE
            usage = Usage(cache_read=read_tokens, cache_write=prompt_tokens - read_tokens, output=output_tokens)
        write_cost = 3.75 * usage.cache_write + 6 * usage.cache_write_long
        self.usd += (3 * usage.uncached + 0.3 * usage.cache_read + write_cost + 15 * usage.output) / 1e6
        return usage


class MeteredChat(Chat):
    """Records each completed call, and bills it twice: as the proxy sent it, and as the client built it."""

    def __init__(self, home=None, *, thinking=False, scale=1.0, clock=None, **options):
        self.clock = clock or FakeClock()
        super().__init__(home, engine=Engine(Store(home, self.clock)), thinking=thinking)
        self.policy = make_policy(**options)
        self.origin = Origin("Claude Code", "/home/dev/shop")
        self.fields["cache_control"] = {"type": "ephemeral"}
        self.recorder = Recorder(self.engine)
        self.proxied_meter = BillingMeter(self.clock, scale)
        self.direct_meter = BillingMeter(self.clock, scale)

    @property
    def store(self):
        return self.engine.store

    def restart_engine(self):
        self.engine = Engine(open_separate_store(self.home, self.clock))
        self.recorder = Recorder(self.engine)

    def enable_keepalive(self, **options):
        settings = replace(self.policy.settings, keep_warm=KeepaliveSettings(enabled=True, **options))
        self.policy = make_policy(settings=settings, subscription=self.policy.subscription)

    def advance_clock(self, seconds):
        self.clock.now += seconds

    def add_response(self, *content, proxied=True):
        original_request = self.build_request()
        super().add_response(*content, proxied=proxied)
        if proxied:
            response = ModelResponse()
            response_blocks = self.messages[-1]["content"]
            self.direct_meter.charge_request(original_request, response_blocks)
            response.usage = self.proxied_meter.charge_request(self.sent[-1], response_blocks)
            self.record = self.recorder.record_call(self.turn, response, self.origin)
        self.advance_clock(5)

    def read_files(self, *names, lines=60):
        for name in names:
            numbered_text = "\n".join(
                f"{number}\t{line}" for number, line in enumerate(make_source_lines(lines, name), 1)
            )
            self.add_tool_call("Read", {"file_path": f"/src/{name}.py"}, numbered_text)

    def add_long_turn(self, name="module"):
        """Complete a turn whose file reads are enough for a compaction, and add the next prompt."""
        self.read_files(*(f"{name}{number}" for number in range(12)), lines=300)
        self.run_small_calls(3)
        self.add_user_turn()

    def set_cache_ttl(self, ttl):
        settings = replace(self.policy.settings, prompt_cache=replace(self.policy.settings.prompt_cache, ttl=ttl))
        self.policy = make_policy(settings=settings, subscription=self.policy.subscription)

    def run_small_calls(self, turns=6):
        for turn in range(turns):
            self.add_tool_call("Bash", {"command": f"true {turn}"}, "ok")

    def get_summary(self, unit="all"):
        return UsageStatistics(self.store).get_summary(Period(unit))
