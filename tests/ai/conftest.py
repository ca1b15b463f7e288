import pytest

from tests.support.ai import AiHarness, ScriptedBackend


@pytest.fixture
def backend():
    with ScriptedBackend() as server:
        yield server


@pytest.fixture
def harness(home, backend):
    return AiHarness(home, backend.url)
