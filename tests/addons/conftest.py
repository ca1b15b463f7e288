import pytest

from tests.support.provider import Provider
from tests.support.proxy import Proxy
from tests.support.upstream import Upstream


@pytest.fixture(scope="session")
def _session_proxy(tmp_path_factory):
    home = tmp_path_factory.mktemp("shared") / "home"
    home.mkdir()
    (home / "squeezr.toml").write_text('[proxy]\ncors_origins = ["http://app.test:3000"]\n')
    with Upstream(None) as upstream:
        names = ("ANTHROPIC", "OPENAI", "GEMINI", "CHATGPT", "CODE_ASSIST", "LOCAL")
        with Proxy(home, **{f"SQUEEZR_{name}_UPSTREAM": f"{upstream.url}/{name.lower()}" for name in names}) as proxy:
            proxy.upstream = upstream
            yield proxy


@pytest.fixture
def shared_proxy(_session_proxy):
    """Return the session's proxy with a new mock `provider`. Upstream paths start with the provider's name."""
    _session_proxy.provider = Provider()
    _session_proxy.upstream.handle_request = _session_proxy.provider.handle_request
    _session_proxy.upstream.requests.clear()
    return _session_proxy
