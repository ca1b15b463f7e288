import pytest
from playwright.sync_api import sync_playwright

from squeezr_addons.accounting.usage_store import UsageStore
from squeezr_addons.service.runtime import find_running_proxy, get_control_token
from squeezr_addons.store.store import Store
from tests.support.browser import install_chromium
from tests.support.model import Model
from tests.support.proxy import Proxy, wait_until
from tests.support.upstream import MockResponse, Upstream


@pytest.fixture(scope="module")
def shared_proxy(tmp_path_factory):
    home = tmp_path_factory.mktemp("web") / "home"
    with (
        Upstream(Model().handle_request) as upstream,
        Upstream(lambda request: MockResponse(b'{"models": []}')) as ollama,
        Proxy(home, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url, SQUEEZR_LOCAL_UPSTREAM=ollama.url) as proxy,
    ):
        wait_until(lambda: find_running_proxy(home))
        proxy.upstream = upstream
        proxy.store = Store(home)
        proxy.usage_store = UsageStore(proxy.store)
        yield proxy


@pytest.fixture
def proxy(shared_proxy):
    """The module's shared proxy, with its statistics, overrides and config file reset."""
    shared_proxy.token = get_control_token(shared_proxy.home)  # a restart replaces it
    shared_proxy.auth_headers = {"authorization": f"Bearer {shared_proxy.token}"}
    shared_proxy.usage_store.reset_statistics()
    shared_proxy.store.database.set_meta("rolled up", 0)  # record ids start from 1 again
    shared_proxy.store.overrides.update_overrides(bypass=False, mode=None, ai=None, native_compact=False)
    (shared_proxy.home / "squeezr.toml").unlink(missing_ok=True)
    return shared_proxy


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=install_chromium())


@pytest.fixture
def page(browser, shared_proxy):
    """A page that fails the test on a script error, a CSP violation, or a request to another origin."""
    errors = []
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    page.on("pageerror", errors.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith((shared_proxy.url, "file:")) or errors.append(request.url)
    )
    yield page
    page.close()
    assert not errors
