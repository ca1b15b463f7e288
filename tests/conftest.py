import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.chat import Chat
from tests.support.model import Model
from tests.support.proxy import Proxy
from tests.support.upstream import Upstream

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Return a separate Squeezr home for each test, and clear the developer's SQUEEZR_* variables."""
    for name in [name for name in os.environ if name.startswith("SQUEEZR_")]:
        monkeypatch.delenv(name)
    path = tmp_path / "squeezr-home"
    monkeypatch.setenv("SQUEEZR_HOME", str(path))
    return path


@pytest.fixture
def chat(home):
    return Chat(home)


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def upstream(model):
    with Upstream(model.handle_request) as server:
        yield server


@pytest.fixture
def proxy(home, upstream):
    with Proxy(home, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url) as running_proxy:
        yield running_proxy
