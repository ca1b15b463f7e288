import pytest

from squeezr_addons.setup import installer
from tests.support.user_environment import UserEnvironment


@pytest.fixture
def user_environment(tmp_path, monkeypatch):
    user_environment = UserEnvironment(tmp_path, monkeypatch)
    yield user_environment
    user_environment.stop_proxy()
    user_environment.stop_port_holder()


@pytest.fixture
def no_proxy_process(monkeypatch):
    monkeypatch.setattr(installer.control, "start_proxy", lambda *_, **__: None)
