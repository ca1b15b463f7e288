import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squeezr_addons import rawjson
from squeezr_addons.protocols import models
from squeezr_addons.protocols.parser import split_body

TEXTS = st.sampled_from(["", "a", "a", "],", '"messages":[', "\ud800", "long " * 80])


def parse_message(item):
    return models.parse_message_content("user", item["content"])


def assert_matches_full_parse(body):
    fields, items = split_body(body, "messages", parse_message)
    expected_fields = rawjson.split_object(body)
    assert list(fields) == list(expected_fields)
    assert list(map(bytes, fields.values())) == list(map(bytes, expected_fields.values()))
    assert list(map(bytes, items.render_items([None] * len(items.blocks)))) == [
        *map(bytes, rawjson.split_array(expected_fields["messages"]))
    ]
    assert [block.texts[0] for block in items.blocks] == [
        message["content"] for message in json.loads(body)["messages"] if message["content"]
    ]


def build_messages(*texts):
    return [{"content": text} for text in texts]


@given(st.lists(st.tuples(st.integers(0, 6), st.lists(TEXTS, max_size=7))), st.sampled_from([None, 1]), st.booleans())
def test_split_body_is_independent_of_earlier_bodies(turns, indent, has_duplicate_list):
    texts = []
    for dropped_count, added_texts in turns:
        texts = texts[: max(0, len(texts) - dropped_count)] + added_texts
        fields = {
            "echo": build_messages(*texts) if has_duplicate_list else [],
            "messages": build_messages(*texts),
            "after": len(texts),
        }
        assert_matches_full_parse(json.dumps(fields, indent=indent).encode())


def test_last_duplicate_key_takes_precedence():
    body = json.dumps({"messages": build_messages(*"abcdef")}).encode()
    assert_matches_full_parse(body)
    assert_matches_full_parse(body[:-1] + b', "messages": [{"content": "z"}]}')


def test_string_equal_to_the_list_is_not_parsed_as_it():
    body = b'{"system": "[{},{},{},{},{}]", "messages": [{},{},{},{},{}]}'
    assert [len(split_body(body, "messages", list)[1].raw_items) for _ in range(2)] == [5, 5]


@pytest.mark.parametrize("suffix", [b"]}", b"", b'{"content": "b"}]'])
def test_cached_prefix_does_not_hide_a_malformed_body(suffix):
    body = json.dumps({"messages": build_messages(*"abcde")}).encode()
    assert_matches_full_parse(body)
    with pytest.raises(ValueError):
        split_body(body[: body.index(b'{"content": "b"')] + suffix, "messages", parse_message)


def test_cached_items_are_not_scanned_again(monkeypatch):
    texts = [f"turn {index} " * 50 for index in range(100)]
    assert_matches_full_parse(json.dumps({"messages": build_messages(*texts[:-2])}).encode())
    scanned_lengths = []
    split_object = rawjson.split_object
    monkeypatch.setattr(rawjson, "split_object", lambda raw: scanned_lengths.append(len(raw)) or split_object(raw))
    body = json.dumps({"messages": build_messages(*texts)}).encode()
    split_body(body, "messages", parse_message)
    assert sum(scanned_lengths) < len(body) / 10
