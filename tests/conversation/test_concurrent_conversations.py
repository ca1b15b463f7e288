"""Nearly identical conversations share one store under faults, and each is sent what it would be sent alone.

A seed gives one schedule of events. It runs once whole, and once for each conversation with only that conversation's
events and the faults that all share. A conversation's forks count as part of it.
"""

import copy
import json
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from squeezr_addons.conversation.compaction import trigger
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.conversation.rewrite_states import Rejection
from squeezr_addons.protocols import anthropic
from squeezr_addons.store.store import Store
from tests.support.chat import make_source_lines, make_tool, number_lines
from tests.support.compaction import EXPAND_TOOL, MARKER, assert_valid_request, make_compaction_policy
from tests.support.metered import FakeClock
from tests.support.model import make_text_block, make_tool_call, sign_request
from tests.support.stores import open_separate_store

SEEDS = range(8, 16)
EVENTS_PER_CONVERSATION = 56
LONG_DESCRIPTION = "Runs a command.\n\n" + "Here is one more example of its use. " * 20
OUTCOME_WEIGHTS = {"call": 14, "answer": 8, "unknown 400": 3, "unrelated 400": 1, "413": 1, "529": 1}
REJECTIONS = {
    "unknown 400": Rejection(400, "invalid request"),
    "unrelated 400": Rejection(400, "max_tokens: 999999 > 128000"),
    "413": Rejection(413),
}
SHARED_EVENT_WEIGHTS = {"pause": 8, "fill disk": 1, "free disk": 4, "restart": 2}
VARIABLE_TEXT = re.compile(r'\b\d{15}\b|(?<="signature": ")\w{64}|, "ttl": "1h"')


@dataclass(frozen=True)
class Event:
    conversation: int | None
    """None for an event that all conversations share."""
    kind: str
    seed: int


def build_schedule(seed):
    rng = random.Random(seed)
    conversation_count = 8 - seed % 4 * 2
    events = []
    for _ in range(conversation_count * EVENTS_PER_CONVERSATION):
        if rng.random() < 0.4 / conversation_count:
            [kind] = rng.choices(list(SHARED_EVENT_WEIGHTS), list(SHARED_EVENT_WEIGHTS.values()))
            events.append(Event(None, kind, 0))
        kind = "fork" if rng.random() < 0.03 else "step"
        events.append(Event(rng.randrange(conversation_count), kind, rng.getrandbits(32)))
    return conversation_count, events


class Branch:
    """A conversation or one of its forks. Each step either sends a request or ends the one in flight."""

    def __init__(self, number, seed):
        rng = random.Random(f"{seed} {number}")
        self.number = number
        self.has_thinking = rng.random() < 0.75
        self.call_id_format = rng.choice(["call_{position}", "call_0", "", "toolu_{seed}"])
        options = rng.choice([{}, {}, {}, {"mode": "lossless"}, {"subscription": True}, {"disabled": True}])
        ttl = rng.choice(["client", "1h"])
        self.policy = make_compaction_policy(keep_tokens=300, ttl=ttl, session_id=str(number), **options)
        self.tools = [make_tool("Read"), make_tool("Bash", LONG_DESCRIPTION)]
        self.tools += [make_tool(EXPAND_TOOL)] * rng.randrange(2)
        self.messages = [{"role": "user", "content": [make_text_block("Fix the bug.")]}]
        self.turn = None

    def create_fork(self, rng):
        fork = copy.copy(self)
        fork.messages = copy.deepcopy(self.messages[: rng.choice([None, None, -2])] or self.messages)
        fork.messages[-1]["content"].append(make_text_block(f"Another way, {rng.random()}."))
        fork.turn = None
        return fork

    def send_request(self, engine):
        request = {"model": "claude-opus-5-5", "cache_control": MARKER, "tools": self.tools, "messages": self.messages}
        self.body = json.dumps(request).encode()
        self.turn = engine.prepare_turn(anthropic.parse_request(self.body), self.policy)
        return self.render_request()

    def render_request(self):
        self.sent = json.loads(self.turn.render_body() or self.body)
        assert_valid_request(self.sent)
        return self.sent

    def end_request(self, event):
        """Give the request in flight its outcome, and return the retries that the proxy sent."""
        rng = random.Random(event.seed)
        [outcome] = rng.choices(list(OUTCOME_WEIGHTS), list(OUTCOME_WEIGHTS.values()))
        retries = []
        rejection = REJECTIONS.get(outcome)
        had_new_compaction = self.turn.history.new_compaction is not None
        had_long_ttl = self.turn.cache.has_long_ttl
        while rejection and self.turn.prepare_retry(rejection):
            retries.append(self.render_request())
            # No retry without the TTL succeeds: that is remembered for the upstream, so conversations do share it.
            if had_new_compaction and self.turn.cache.has_long_ttl == had_long_ttl and rng.random() < 0.5:
                rejection = None
                outcome = "call"
        if rejection:
            self.turn.record_rejection(rejection)
        elif outcome != "529":
            self.add_response(outcome, event.seed, rng)
        self.turn.release_request()
        self.turn = None
        return retries

    def add_response(self, outcome, seed, rng):
        position = len(self.messages)
        # Without thinking, conversations with the same blocks would be one conversation.
        text = "I will look." if self.has_thinking else f"I will look, {self.number}."
        content = [make_text_block(text)]
        user_content = [make_text_block("Go on.")]
        if outcome == "call":
            name = rng.choice("ab") if position < 6 else rng.choice("abcdefgh")
            call_id = self.call_id_format.format(position=position, seed=seed)
            content.append(make_tool_call(call_id, "Read", file_path=f"/src/{name}.py"))
            output = number_lines(make_source_lines(30, name))
            user_content = [{"type": "tool_result", "tool_use_id": call_id, "content": output}]
        if self.has_thinking:
            content.insert(0, {"type": "thinking", "thinking": "", "signature": f"{sign_request(self.sent)[0]}.{seed}"})
        message = {"role": "assistant", "content": content}
        usage = {"cache_read_input_tokens": len(json.dumps(self.sent)) // 4, "output_tokens": rng.randrange(50, 900)}
        response = anthropic.MessagesResponse()
        response.read_event(message | {"type": "message", "usage": usage})
        self.turn.record_response_blocks(response.blocks)
        self.turn.record_completion(response)
        self.messages = [*self.messages, message, {"role": "user", "content": user_content}]


class Simulation:
    def __init__(self, home, seed):
        self.home = home
        self.seed = seed
        self.clock = FakeClock()
        self.engine = Engine(Store(home, self.clock))
        self.engine.store.retention.get_current_day()
        self.is_disk_full = False
        self.branches = {}
        self.sent = defaultdict(list)
        self.counts = Counter()

    def run_events(self, events):
        for event in events:
            if event.conversation is None:
                self.apply_shared_event(event.kind)
            else:
                self.apply_conversation_event(event)
        return self

    def apply_shared_event(self, kind):
        if kind == "pause":
            self.clock.now += 4000
        elif kind != "restart":
            self.is_disk_full = kind == "fill disk"
            self.engine.store.database.fetch_rows(f"PRAGMA query_only = {self.is_disk_full}")
        elif not self.is_disk_full:  # a restart on a full disk loses the pending writes, as the docs say
            self.engine.rewrite_log.flush_pending_writes()
            self.engine = Engine(open_separate_store(self.home, self.clock))
            self.counts["restarts"] += 1
            for branches in self.branches.values():
                for branch in branches:
                    branch.turn = None

    def apply_conversation_event(self, event):
        rng = random.Random(-event.seed - 1)
        if event.conversation not in self.branches:
            self.branches[event.conversation] = [Branch(event.conversation, self.seed)]
        branches = self.branches[event.conversation]
        branch = rng.choice(branches)
        requests = []
        if event.kind == "fork":
            branches.append(branch.create_fork(rng))
            self.counts["forks"] += 1
        elif branch.turn:
            requests = branch.end_request(event)
            self.counts["retries"] += len(requests)
        else:
            requests = [branch.send_request(self.engine)]
            self.counts["compactions"] += branch.turn.history.new_compaction is not None
            self.counts["requests on a full disk"] += self.is_disk_full
        self.sent[event.conversation] += [VARIABLE_TEXT.sub("", json.dumps(request)) for request in requests]


def test_each_conversation_is_sent_what_it_would_be_sent_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(trigger, "MIN_REMOVABLE_TOKENS", 500)
    monkeypatch.setattr("squeezr_addons.store.database.is_writable_directory", lambda _: False)
    counts = Counter()
    for seed in SEEDS:
        conversation_count, events = build_schedule(seed)
        together = Simulation(tmp_path / f"{seed}", seed).run_events(events)
        counts += together.counts
        for number in range(conversation_count):
            own_events = [event for event in events if event.conversation in (None, number)]
            alone = Simulation(tmp_path / f"{seed}-{number}", seed).run_events(own_events)
            for index, (sent, expected) in enumerate(zip(together.sent[number], alone.sent[number], strict=True)):
                assert json.loads(sent) == json.loads(expected), f"seed {seed}, conversation {number}, request {index}"
    for name in ("forks", "restarts", "retries", "compactions", "requests on a full disk"):
        assert counts[name] >= 10, name
