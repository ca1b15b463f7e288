"""Zest's choice of the calls that a compaction keeps."""

import json

from msgspec.structs import replace

from squeezr_addons.compression.zest import WEIGHTS_PATH, load_models, select_names, split_words
from squeezr_addons.config.schema import CompactionSettings
from squeezr_addons.conversation.compaction import scoring
from tests.support.chat import make_policy
from tests.support.compaction import CompactingChat


def compact_with_zest(keep_tokens):
    chat = CompactingChat()
    settings = replace(chat.policy.settings, compaction=CompactionSettings(keep_tokens, "zest"))
    chat.policy = make_policy(settings=replace(settings, compression=replace(settings.compression, keep_recent=0)))
    edit = {
        "file_path": "/work/shop/src/cart.py",
        "old_string": "pass",
        "new_string": "apply_coupon(cart_total, vat_rate)",
    }
    chat.add_tool_call("Edit", edit | {"new_string": edit["new_string"] + "\nround_cents(line_items)"}, "Success.")
    chat.add_tool_call("Edit", edit | {"new_string": "round_cents(cart_total * vat_rate)"}, "Success.")
    for number in range(14):
        chat.add_tool_call(
            "Read",
            {"file_path": f"/work/shop/notes{number}.txt"},
            "\n".join(f"{line}\tplain words about the shop, part {number} line {line}" for line in range(1, 300)),
        )
    return json.dumps(chat.compact_after_pause("Now change the coupon rule in cart.py."))


def test_weights_match_the_features_and_stay_small():
    assert tuple(load_models()["retention"].weights) == scoring.CallFeatures._fields
    assert WEIGHTS_PATH.stat().st_size < 1 << 20


def test_names_are_identifiers_and_hashes():
    words = split_words("Résumé: call parseHeader(max_size) at 3f2a91c, 1234567 times, not a_b")
    assert select_names(words) == {b"parseHeader", b"max_size", b"3f2a91c"}


def test_old_edit_of_a_file_in_use_is_kept_ahead_of_newer_prose():
    assert "round_cents" in compact_with_zest(keep_tokens=5000)


def test_nothing_is_kept_beyond_the_budget():
    assert "round_cents" not in compact_with_zest(keep_tokens=10)


def test_call_is_kept_only_if_its_expected_miss_costs_more_than_carrying_it():
    token_counts = {"likely": 1000, "unlikely": 1000, "large": 20_000}
    probabilities = {"likely": 0.5, "unlikely": 0.01, "large": 0.5}
    assert scoring.select_by_probability(probabilities, token_counts, 25_000, 0) == {"likely"}
