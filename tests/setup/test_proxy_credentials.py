"""Setup behind an upstream proxy whose URL has a password."""

import base64
from contextlib import ExitStack

import httpx2
import pytest

from squeezr_addons.errors import SqueezrError
from squeezr_addons.service.autostart import get_service_manager
from squeezr_addons.service.runtime import Installation, remove_url_credentials
from squeezr_addons.system import HostEnvironment
from tests.faults.test_ports import start_server
from tests.support.proxy import CLAUDE_HEADERS, find_free_port

PASSWORD = "dummy-4f9c"
PROXY_URL = f"http://me:{PASSWORD}@proxy.example:3128"


def list_files_with_password(user_environment):
    paths = filter(lambda path: path.is_file(), user_environment.user_directory.rglob("*"))
    return [path for path in paths if PASSWORD.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://me:p@s/s://@proxy:3128/", "http://proxy:3128/"),
        ("me:a://b@proxy:3128", "proxy:3128"),
        ("https://[::1]:3128", "https://[::1]:3128"),
    ],
)
def test_remove_url_credentials(url, expected):
    assert remove_url_credentials(url) == expected


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_manager_reports_whether_it_has_credentials(user_environment, platform):
    manager = get_service_manager(HostEnvironment(platform), user_environment.home)
    assert not manager.has_proxy_credentials()
    (user_environment.state_directory / "SQUEEZR_COMPANY_PROXY").write_text(PROXY_URL)
    assert manager.has_proxy_credentials()


def test_setup_uses_aliases_and_commands_that_need_service_name_remedy(user_environment, monkeypatch):
    user_environment.install_clients()
    monkeypatch.setenv("https_proxy", PROXY_URL)
    for arguments in (["desktop", "start"], ["setup", "--yes", "--system-proxy"]):
        with pytest.raises(SqueezrError, match=r"https_proxy has credentials.* set SQUEEZR_COMPANY_PROXY"):
            user_environment.run_squeezr(*arguments)
    output = user_environment.run_squeezr("setup", "--yes").output
    assert "set SQUEEZR_COMPANY_PROXY" in output
    assert PASSWORD not in output
    assert "squeezr run -- claude" in user_environment.run_in_shell("alias claude")
    assert list_files_with_password(user_environment) == []


def test_password_of_earlier_version_is_reported_and_removed(user_environment, no_proxy_process):
    user_environment.install_clients()
    user_environment.run_squeezr("setup", "--yes")
    installation = Installation(user_environment.home)
    installation.environment["HTTPS_PROXY"] = PROXY_URL
    installation.save_file(user_environment.home)
    assert installation.resolve_service_variables({})["HTTPS_PROXY"] == PROXY_URL
    problems = user_environment.run_squeezr_json("doctor", expected_exit_code=1)["clients' settings"]
    assert problems == ["setup.json has the credentials in HTTPS_PROXY. `squeezr setup` fixes that."]
    user_environment.run_squeezr("setup", "--yes")
    assert list_files_with_password(user_environment) == []


@pytest.mark.real_client
@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "SQUEEZR_COMPANY_PROXY"])
def test_service_gets_credentials_from_its_manager(user_environment, monkeypatch, variable):
    port = find_free_port()
    proxy_url = f"http://me:{PASSWORD}@127.0.0.1:{port}"
    user_environment.install_clients()
    monkeypatch.setenv(variable, proxy_url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://provider.invalid")
    (user_environment.state_directory / "SQUEEZR_COMPANY_PROXY").write_text(proxy_url)
    user_environment.run_squeezr("setup", "--yes")
    authorizations = set()

    def refuse_connect(handler):
        authorizations.add(handler.headers["proxy-authorization"])
        handler.send_error(403)

    with ExitStack() as stack:
        start_server(stack, port, refuse_connect)
        base_url = user_environment.run_in_shell("echo $ANTHROPIC_BASE_URL")
        httpx2.post(f"{base_url}/v1/messages", json={}, headers=CLAUDE_HEADERS, trust_env=False)
    assert authorizations == {f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"}
    assert list_files_with_password(user_environment) == []
