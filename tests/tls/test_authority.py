import shlex
import ssl

import httpx2
import pytest
from typer.testing import CliRunner

from squeezr_addons.cli.setup_commands import ca_app
from squeezr_addons.errors import SqueezrError
from squeezr_addons.tls import authority, trust
from tests.addons.test_intercepting import create_tls_server
from tests.support.upstream import MockResponse


def test_ca_key_is_private_and_reused_until_hosts_change(home):
    assert authority.ensure_ca(home, ["a.test"])
    assert not authority.ensure_ca(home, ["A.test"])
    assert authority.get_key_path(home).stat().st_mode & 0o777 == 0o600
    assert "PRIVATE" not in authority.get_certificate_path(home).read_text()
    assert authority.ensure_ca(home, ["a.test", "b.test"])
    assert authority.ensure_ca(home, [])
    assert authority.get_permitted_hosts(authority.load_ca_certificate(home)) == ["invalid"]


def test_ca_cannot_sign_for_other_hosts(home):
    authority.ensure_ca(home, ["a.test"])
    context = ssl.create_default_context(cafile=authority.get_certificate_path(home))

    def fetch_body(host):
        with (
            create_tls_server(home, host, lambda _: MockResponse(b"ok")) as server,
            httpx2.Client(verify=context, trust_env=False) as http,
        ):
            return http.get(server.url.replace("http", "https"), extensions={"sni_hostname": host}).text

    assert fetch_body("a.test") == "ok"
    with pytest.raises(httpx2.ConnectError, match="permitted subtree"):
        fetch_body("b.test")


def test_custom_ca_stays_trusted_and_own_ca_is_not_trusted_upstream(home, tmp_path):
    authority.ensure_ca(tmp_path / "company", ["a.test"])
    custom_ca_path = authority.get_certificate_path(tmp_path / "company")
    variables = trust.install_ca(home, ["a.test"], {"NODE_EXTRA_CA_CERTS": str(custom_ca_path)})
    trust.install_ca(home, ["a.test"], variables)
    trust.write_bundles(home, {})  # as when a service manager starts the proxy
    own_pem = authority.get_certificate_path(home).read_text()
    custom_pem = custom_ca_path.read_text()
    client_bundle = authority.get_bundle_path(home).read_text()
    upstream_bundle = authority.get_upstream_bundle_path(home).read_text()
    assert own_pem in client_bundle
    assert custom_pem in client_bundle
    assert own_pem not in upstream_bundle
    assert custom_pem in upstream_bundle
    trust.remove_ca(home)
    assert authority.get_bundle_path(home).read_text() == upstream_bundle


def test_ca_commands_install_locate_and_remove_certificate(home, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://me:it's@corp.test:3128")
    lines = CliRunner().invoke(ca_app, ["install"]).stdout.splitlines()
    exported = dict(shlex.split(line)[1].split("=", 1) for line in lines)
    assert exported["HTTPS_PROXY"] == "http://127.0.0.1:8081"
    assert "127.0.0.1" in exported["NO_PROXY"]
    assert exported["SQUEEZR_COMPANY_PROXY"] == "http://me:it's@corp.test:3128"
    assert CliRunner().invoke(ca_app, ["path"]).stdout.strip() == str(authority.get_certificate_path(home))
    CliRunner().invoke(ca_app, ["remove"])
    assert not authority.get_key_path(home).exists()
    assert isinstance(CliRunner().invoke(ca_app, ["path"]).exception, SqueezrError)


def test_unreadable_extra_bundle_error_names_the_file(home):
    with pytest.raises(SqueezrError, match=r"proxy\.ca_bundle is 'missing\.pem'"):
        trust.write_bundles(home, {}, "missing.pem")
