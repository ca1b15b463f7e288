"""Sets each field of a request or response to an invalid value. Parsing may raise; no later step may."""

import copy
import json
from contextlib import suppress
from dataclasses import astuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squeezr_addons import rawjson
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.protocols.bodies import EventReader
from squeezr_addons.protocols.registry import PARSE_ERRORS, find_api
from squeezr_addons.store.store import Store
from tests.support import model
from tests.support.chat import make_policy, make_source_lines, make_tool
from tests.support.dialects import DIALECTS
from tests.support.model import make_text_block, make_tool_call

INVALID_VALUES = [None, True, -1, 10**30, 1.5, "", "\ud800", [], [None], {}, {"a": []}]
RESPONSE_BLOCKS = [make_text_block("Looking."), make_tool_call("a", "Bash", command="./build")]
MESSAGES = [
    {"role": "user", "content": "Fix it."},
    {"role": "assistant", "content": RESPONSE_BLOCKS},
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "a", "content": f"{make_source_lines(1)[0]}\n" * 9}],
    },
]
APIS = ["anthropic", *DIALECTS]


def build_api_and_request(name):
    if name == "anthropic":
        return find_api("/v1/messages"), {
            "model": "m",
            "system": "Hi.",
            "tools": [make_tool("Bash")],
            "messages": MESSAGES,
        }
    return find_api(DIALECTS[name].path), DIALECTS[name].build_request(MESSAGES, tools=["Bash"])


def build_events(name):
    message = {"content": RESPONSE_BLOCKS, "stop_reason": "tool_use", "usage": {"input_tokens": 9}}
    chunks = (
        model.encode_stream(message)
        if name == "anthropic"
        else DIALECTS[name].build_response(RESPONSE_BLOCKS, True).body
    )
    reader = EventReader("text/event-stream", "")
    return [event for chunk in [*chunks, b""] for event in reader.feed_chunk(chunk)]


def generate_variants(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for invalid_value in [*INVALID_VALUES, *generate_variants(value[key])]:
                changed = copy.copy(value)
                changed[key] = invalid_value
                yield changed


@pytest.mark.parametrize("name", APIS)
def test_parsed_request_can_be_rendered(name, caplog):
    api, request = build_api_and_request(name)
    engine = Engine(Store(None))
    for variant in generate_variants(request):
        body = json.dumps(variant).encode()
        try:
            parsed = api.parse_request(body)
        except PARSE_ERRORS:
            continue
        turn = engine.prepare_turn(parsed, make_policy())
        if turn:
            assert isinstance(json.loads(turn.render_body() or body), dict)
            turn.record_completion()
            engine.prefetch_line_index(turn)
    assert not caplog.records


@pytest.mark.parametrize("name", APIS)
def test_response_usage_and_id_are_always_storable(name):
    api, _ = build_api_and_request(name)
    for events in generate_variants(build_events(name)):
        response = api.create_response()
        with suppress(*PARSE_ERRORS):
            for event in events:
                response.read_event(event)
        for count in astuple(response.usage):
            assert type(count) is int
            assert 0 <= count < 2**63
        assert isinstance(response.id, str)
        assert isinstance(response.error, str)


text_strategy = st.text(st.sampled_from('a"\\/ud\ud800\udc00é\0'), max_size=6)
value_strategy = st.recursive(
    st.none() | st.integers() | text_strategy,
    lambda children: st.lists(children) | st.dictionaries(text_strategy, children),
    max_leaves=4,
)


@given(st.dictionaries(text_strategy, value_strategy, max_size=4), st.lists(value_strategy, max_size=4))
def test_json_split_and_join_round_trip(members, elements):
    for value, split, join in (
        (members, rawjson.split_object, rawjson.join_object),
        (elements, rawjson.split_array, rawjson.join_array),
    ):
        raw = json.dumps(value).encode()
        assert json.loads(join(split(raw))) == json.loads(raw)
