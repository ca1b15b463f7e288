"""`squeezr doctor --live`, against the mock provider."""

import json
import subprocess

import pytest

from squeezr_addons.cli.live_check import find_live_targets, run_live_checks
from squeezr_addons.errors import SqueezrError
from tests.support.model import make_error_response, make_text_block
from tests.support.proxy import SQUEEZR, build_clean_environment
from tests.support.strict_provider import StrictProvider
from tests.support.upstream import Upstream

KEYS = {"ANTHROPIC_API_KEY": "sk-ant-api03-dummy", "OPENAI_API_KEY": "sk-proj-dummy"}


@pytest.fixture
def provider():
    return StrictProvider(lambda request: [make_text_block("391")])


@pytest.fixture
def variables(provider, monkeypatch):
    with Upstream(provider.handle_request) as upstream:
        variables = KEYS | {"ANTHROPIC_BASE_URL": upstream.url, "OPENAI_BASE_URL": f"{upstream.url}/v1"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield variables


def run_doctor(home, variables, *arguments, answer=""):
    environment = build_clean_environment(home, **variables)
    command = [SQUEEZR, "doctor", "--live", *arguments]
    return subprocess.run(command, env=environment, input=answer, capture_output=True, text=True, timeout=120)


def test_both_providers_get_a_compacted_history_with_the_long_ttl(home, provider, variables):
    result = run_doctor(home, variables, "--yes", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    checks = [f"{name}: {check}" for name in ("Anthropic", "OpenAI") for check in ("compacted history", "cache TTL")]
    assert json.loads(result.stdout) == {check: [] for check in checks}
    assert result.stderr.count("at most about $0.") == 2
    assert not provider.violations
    bodies = [json.dumps(exchange.request) for exchange in provider.exchanges]
    assert ["[squeezr: index of 3 " in body for body in bodies] == [False, True, True] * 2
    assert all('"ttl": "1h"' in body or '"ttl": "12h"' in body for body in bodies)


def test_nothing_is_sent_if_the_user_declines(home, provider, variables):
    result = run_doctor(home, variables, answer="n\n")
    assert result.returncode == 1
    assert "at most about $0." in result.stderr
    assert not provider.exchanges


def test_refused_compaction_is_reported_without_the_key(home, provider, variables):
    refusal = make_error_response(400, f"no index for {KEYS['ANTHROPIC_API_KEY']}")
    provider.respond = lambda request: refusal if "index of" in str(request["messages"]) else [make_text_block("2")]
    problems = run_live_checks(find_live_targets(home, [])[0])
    assert problems["Anthropic: compacted history"] == [
        "A request with the compacted history failed: HTTP 400, no index for [key]"
    ]
    assert "not checked" in problems["Anthropic: cache TTL"][0]


@pytest.mark.parametrize("is_ttl_honoured", [True, False])
def test_wait_detects_an_entry_that_expires_with_the_default_ttl(home, provider, variables, is_ttl_honoured):
    pauses = []
    provider.clock = lambda: 1 + sum(pauses)
    if not is_ttl_honoured:
        provider.ttl_seconds_by_name |= {"1h": 300, "12h": 1800}
    for target in find_live_targets(home, []):
        compaction_problems, ttl_problems = run_live_checks(target, pauses.append).values()
        assert not compaction_problems
        assert ["and 0 were read" in problem for problem in ttl_problems] == ([] if is_ttl_honoured else [True])
    assert pauses == [330, 1830]


@pytest.mark.parametrize(
    ("key", "message"),
    [("", "needs an API key in"), ("sk-ant-oat01-dummy", "subscription token"), ("sk-ant-é", "characters")],
)
def test_unusable_key_is_refused(home, variables, monkeypatch, key, message):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("ANTHROPIC_API_KEY", key)
    with pytest.raises(SqueezrError, match=message):
        find_live_targets(home, [])


def test_model_option_selects_the_provider_by_name(home, variables):
    targets = find_live_targets(home, ["claude-unpriced"])
    assert [target.model for target in targets] == ["claude-unpriced", "gpt-6.2-sol"]
    assert targets[0].describe_cost().endswith("the price is unknown.")
