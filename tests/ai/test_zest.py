"""Zest as a backend, the default choice of backend, and the rules that every line selection follows."""

import json

import pytest
from typer.testing import CliRunner

from squeezr_addons.ai.prompts import LineSelectionTask
from squeezr_addons.cli.config_commands import ai_app
from squeezr_addons.compression import zest_lines
from squeezr_addons.compression.lossy.excerpt import MIN_SAMPLING_LIMIT, RuleContext
from squeezr_addons.compression.zest import load_models
from squeezr_addons.web.reports import build_config_report
from tests.ai.test_conversations import AI_MARKER_TEXT, AiChat
from tests.ai.test_prompts import restore_original
from tests.support.ai_samples import FAILURE, generate_log, generate_prose
from tests.support.chat import extract_original_id
from tests.support.upstream import MockResponse

LOG = generate_log(has_failure=True)[0]
NAMED_LINE = "the importer handed its lease to replica_west"


def generate_lines(seed, line_count):
    return generate_log(seed, max(11, line_count))[0].split("\n")[:line_count]


def build_model_list(*names):
    return MockResponse(json.dumps({"models": [{"name": name} for name in names]}).encode())


def select_line(lines, line):
    """Return the lines of the rewrite in which a model selected only `line`."""
    task = LineSelectionTask("\n".join(lines), RuleContext("1"), "", is_prose_text=False)
    rewrite = task.build_rewrite(f"[{lines.index(line) + 1}]")
    assert AI_MARKER_TEXT in rewrite
    return rewrite.split("\n")


@pytest.fixture
def zest(harness):
    harness.update_settings("compression", backend="zest")
    return harness


def test_weights_match_the_features():
    assert list(load_models()["lines"].weights) == list(zest_lines.compute_features([""], RuleContext("1")))


def test_any_line_gets_a_probability():
    probabilities = zest_lines.score_lines(["", "\ud800", "日本語", "x" * 100_000, "12\r"], RuleContext("1"))
    assert [0 < probability < 1 for probability in probabilities] == [True] * 5


def test_zest_keeps_a_rare_name_and_required_lines_without_a_request(zest, backend):
    lines = LOG.split("\n")
    lines.insert(15, NAMED_LINE)
    text = "\n".join(lines)
    outcome = zest.compress_text(text)
    assert {NAMED_LINE, FAILURE} <= set(outcome.rewrite.split("\n"))
    assert len(outcome.rewrite) < 0.7 * len(text)
    assert restore_original(outcome.rewrite, text) == text
    assert zest.compress_text(text) == outcome
    assert not backend.requests


@pytest.mark.parametrize(
    ("text", "expected_reason"), [(generate_prose(), "needs a summary"), (f"{LOG}\npassword=dummy", "secret")]
)
def test_zest_leaves_prose_and_screened_text_unchanged(zest, text, expected_reason):
    assert zest.compress_text(text) == (expected_reason, None)


def test_zest_compresses_only_tool_results(zest):
    outcome = zest.create_compressor().compress_text(LOG, RuleContext("1"), is_tool_result=False)
    assert outcome == ("not a tool result", None)


@pytest.mark.parametrize("name", ["zest", "local"])
def test_normal_mode_selects_lines_only_from_the_sampling_limit(harness, name):
    harness.update_settings("compression", backend=name)
    # Each line starts differently, so that the rules sample none of them.
    lines = [
        f"{'bcdfghjklmnpqrst'[n // 16]}a{'bcdfghjklmnpqrst'[n % 16]} {line}"
        for n, line in enumerate(generate_lines(0, 256))
    ]
    text = "\n".join(f"{line}{' again' * (n % 3)}" for n, line in enumerate(lines))
    short_text = text[: MIN_SAMPLING_LIMIT - 1]
    assert AiChat(harness).run_command("docker logs short", short_text) == short_text
    output = AiChat(harness).run_command("docker logs long", text)
    assert AI_MARKER_TEXT in output
    assert harness.store.originals.get_text(extract_original_id(output)) == text


@pytest.mark.parametrize(
    "heading", ["on host {} today:", "== host {} ==", "## host {}", "[host {}]", "\nhost {}", "host {}\n------"]
)
def test_selected_line_stays_under_its_heading(heading):
    lines = []
    for seed, host in enumerate(["north", "south", "west"]):
        lines += heading.format(host).split("\n") + generate_lines(seed, 30)
    lines.insert(len(lines) - 15, NAMED_LINE)
    kept_lines = select_line(lines, NAMED_LINE)
    hosts = [line for line in kept_lines[: kept_lines.index(NAMED_LINE)] if "host" in line]
    assert "west" in hosts[-1]


def test_selected_line_keeps_its_whole_record_and_no_other():
    records = [[f"== job {n} ==", *generate_lines(n, 5)] for n in range(20)]
    records[9].insert(3, NAMED_LINE)
    kept_lines = select_line([line for record in records for line in record], NAMED_LINE)
    unmarked_lines = [line for line in kept_lines if AI_MARKER_TEXT not in line]
    assert unmarked_lines == records[0] + records[9] + records[-1]


@pytest.mark.parametrize(
    ("model_list", "expected_backend"),
    [
        (build_model_list("other:1b", "Small:latest"), "local"),
        (build_model_list("small:7b"), "zest"),
        (MockResponse(b"", 500), "zest"),
        (MockResponse(b"<html>"), "zest"),
    ],
)
def test_default_backend_is_ollama_only_if_it_has_the_model(harness, backend, model_list, expected_backend):
    harness.update_settings("compression", backend="default", ai_compression=True)
    harness.update_settings("local", compression_model="small")
    backend.set_responses(lambda request: model_list if request.path == "/api/tags" else "[2]")
    assert harness.compress_text(LOG).reason == "accepted"
    assert any(request.path == "/api/chat" for request in backend.requests) == (expected_backend == "local")
    assert build_config_report(harness.home, harness.store, harness.settings)["ai_backend"] == expected_backend


def test_default_backend_is_zest_if_ollama_is_disabled(harness, backend):
    harness.update_settings("compression", backend="default")
    harness.update_settings("local", enabled=False)
    assert harness.compress_text(LOG).reason == "accepted"
    assert not backend.requests


def test_ai_command_contacts_ollama_only_while_ai_is_on(home, backend, monkeypatch):
    monkeypatch.setenv("SQUEEZR_LOCAL_UPSTREAM", backend.url)
    backend.set_responses(build_model_list())
    assert "local or zest (local if Ollama has " in CliRunner().invoke(ai_app, []).stdout
    assert not backend.requests
    output = CliRunner().invoke(ai_app, ["--on"]).stdout
    assert "zest (built in)" in output
    assert "Cloud calls" not in output
