import pytest

from tests.support.ai import AiHarness
from tests.support.ai_samples import FAILURE, generate_log
from tests.support.ollama import MODEL, run_ollama

pytestmark = pytest.mark.real_client


def test_real_model_selects_lines_and_missing_model_is_reported(home):
    text = generate_log(line_count=24, has_failure=True)[0]
    with run_ollama() as url:
        harness = AiHarness(home, url)
        harness.update_settings("ai", deadline_seconds=120, min_saving=0.1)
        harness.update_settings("local", compression_model="absent")
        assert harness.compress_text(text).reason == "backend failed"
        assert "ollama pull absent" in harness.status.last_error
        harness.update_settings("local", compression_model=MODEL)
        outcome = harness.compress_text(text)
    assert outcome.reason == "accepted", harness.status
    kept_lines = [line for line in outcome.rewrite.split("\n") if not line.startswith("[squeezr: ")]
    assert FAILURE in kept_lines
    assert set(kept_lines) < set(text.split("\n"))
    assert harness.status.breaker == "closed"
