"""Which blocks of a conversation reach a model, through the real engine."""

import threading
from dataclasses import replace

import pytest

from squeezr_addons.conversation.compaction import trigger
from squeezr_addons.conversation.compaction.compactor import STALE_TURN_COUNT
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.conversation.models import Policy
from tests.support.ai_samples import generate_log, generate_prose, summarize_prose
from tests.support.chat import Chat, extract_original_id
from tests.support.model import get_result_texts, is_extension_of, make_text_block
from tests.support.upstream import MockResponse

LOGS = [generate_log(seed, 40)[0] for seed in range(3)]
LOG = LOGS[0]
AI_MARKER_TEXT = "a model passed over them"


class AiChat(Chat):
    def __init__(self, harness):
        super().__init__(engine=Engine(harness.store))
        self.harness = harness
        self.options = {}

    def send_request(self):
        policy = Policy(self.harness.settings, can_handle_unknown_tool=True, ai=self.harness.create_compressor())
        self.policy = replace(policy, **self.options)
        return super().send_request()


@pytest.fixture
def chat(harness):
    harness.update_settings("compression", mode="aggressive")
    return AiChat(harness)


def test_rewrite_is_lossy_counted_and_expandable(chat, harness):
    output = chat.run_command("docker logs job", LOG)
    rewrite = chat.turn.history.rewrites[-1]
    assert AI_MARKER_TEXT in output
    assert rewrite.is_lossy
    assert rewrite.saved_tokens["AI"] > 0
    assert harness.store.originals.get_text(extract_original_id(output)) == LOG


def test_stored_rewrite_ignores_later_backend_responses(chat, harness, backend):
    harness.update_settings("cache", enabled=False)
    backend.set_responses("[5]", MockResponse(b"", 500), "[20]")
    output = [chat.run_command(f"docker logs job {n}", text) for n, text in enumerate(LOGS)]
    assert [AI_MARKER_TEXT in text for text in output] == [True, False, True]
    harness.reopen_store()
    chat.engine = Engine(harness.store)
    chat.add_user_turn()
    assert get_result_texts(chat.send_request()) == output
    assert len(backend.requests) == 3
    assert all(map(is_extension_of, chat.sent[1:], chat.sent))


def test_rule_rewrite_is_sent_after_deadline(chat, harness, backend):
    text = "\n".join(f"\x1b[32m{line}\x1b[0m" for line in LOG.split("\n"))
    release_event = threading.Event()
    backend.set_responses(lambda request: release_event.wait(60) and "[2]")
    harness.update_settings("ai", deadline_seconds=0.3)
    assert chat.run_command("docker logs job", text) == LOG
    release_event.set()
    assert get_result_texts(chat.send_request()) == [LOG]


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("Read", {"file_path": "notes.txt"}),
        ("Bash", {"command": "cat notes.txt"}),
        ("Bash", {"command": "grep -r the ."}),
        ("Bash", {"command": "docker logs job | tail -40"}),
        ("Bash", {"command": "docker logs job # squeezr:skip"}),
        ("WebFetch", {"url": "https://raw.githubusercontent.com/a/b/main/NOTES"}),
        ("Task", {"prompt": "Look into it."}),
    ],
)
def test_exact_output_is_not_sent_to_model(chat, harness, backend, tool, arguments):
    harness.update_settings("compression", mode="aggressive")
    chat.send_tool_result(tool, arguments, LOG)
    assert not backend.requests


@pytest.mark.parametrize(
    ("compression", "options"),
    [
        ({"dry_run": True}, {}),
        ({"disabled": True}, {}),
        ({"mode": "lossless"}, {}),
        ({}, {"bypass": True}),
        ({}, {"can_handle_unknown_tool": False}),
    ],
    ids=["dry run", "disabled", "lossless", "bypass", "cannot expand"],
)
def test_model_is_not_called_when_lossy_rewrites_are_off(chat, harness, backend, compression, options):
    harness.update_settings("compression", **compression)
    harness.update_settings("ai", system_prompt=True)
    chat.fields["system"] = make_system_blocks("You write code.", generate_prose())
    chat.options = options
    assert chat.run_command("docker logs job", LOG) == LOG
    assert not backend.requests


def test_failed_command_output_is_not_sent_to_model(chat, backend):
    chat.run_command("docker logs job", LOG, is_error=True)
    assert not backend.requests


def test_rerun_command_is_not_compressed(chat):
    assert AI_MARKER_TEXT in chat.run_command("docker logs job", LOGS[0])
    assert chat.run_command("docker logs job", LOGS[1]) == LOGS[1]


def test_expands_are_reported_to_governor(chat, harness):
    first, second = (extract_original_id(chat.run_command(f"docker logs job {n}", LOGS[n])) for n in range(2))
    chat.send_tool_result("squeezr_expand", {"id": first}, "No such tool", is_error=True)
    assert harness.status.governor == "normal"
    chat.run_command(f"squeezr expand {second}", LOGS[1])
    assert harness.status.governor == "raised"


def make_system_blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_system_blocks_after_first_are_summarized_if_enabled(chat, harness, backend):
    backend.set_responses(summarize_prose(generate_prose()))
    harness.update_settings("ai", system_prompt=True)
    chat.fields["system"] = make_system_blocks(generate_prose(1), generate_prose())
    chat.add_user_turn()
    first, second = (block["text"] for block in chat.send_request()["system"])
    assert first == generate_prose(1)
    assert second.endswith(f"]\n{summarize_prose(generate_prose())}")
    assert len(backend.requests) == 1
    assert harness.store.originals.get_text(extract_original_id(second)) == generate_prose()
    assert is_extension_of(chat.sent[1], chat.sent[0])


@pytest.mark.parametrize("subscription", [False, True], ids=["without the option", "on a subscription"])
def test_system_prompt_is_kept_without_option_or_on_subscription(chat, harness, backend, subscription):
    harness.update_settings("ai", system_prompt=subscription)
    harness.update_settings("compression", edit_subscription_requests=True)
    chat.fields["system"] = make_system_blocks("You write code.", generate_prose())
    chat.options = {"subscription": subscription}
    assert chat.send_request()["system"] == chat.fields["system"]
    assert not backend.requests


@pytest.mark.parametrize("is_enabled", [True, False])
def test_old_response_is_summarized_only_at_compaction(chat, harness, backend, is_enabled, monkeypatch):
    backend.set_responses(summarize_prose(generate_prose()))
    harness.update_settings("compression", compress_assistant_ai=is_enabled)
    chat.thinking = False
    chat.fields["cache_control"] = {"type": "ephemeral"}
    chat.add_response(make_text_block(generate_prose()))
    chat.messages.append({"role": "user", "content": "Go on."})
    for _ in range(STALE_TURN_COUNT + 1):
        chat.add_user_turn()
    assert not backend.requests
    harness.now += 7200
    monkeypatch.setattr(trigger, "MIN_REMOVABLE_TOKENS", 0)
    compacted_text = chat.send_request()["messages"][1]["content"][0]["text"]
    assert compacted_text.endswith(f"]\n{summarize_prose(generate_prose())}") == is_enabled
    assert harness.store.originals.get_text(extract_original_id(compacted_text)) == generate_prose()
