import pytest

from tests.clients.task import create_project
from tests.support.provider import MockUpstreamProxy


@pytest.fixture
def project_directory(tmp_path):
    return create_project(tmp_path)


@pytest.fixture
def offline_variables():
    """Proxy variables that make a local server reject every request to the internet."""
    with MockUpstreamProxy() as rejecting_proxy:
        yield {"HTTPS_PROXY": rejecting_proxy.url, "HTTP_PROXY": rejecting_proxy.url, "NO_PROXY": "127.0.0.1,localhost"}
