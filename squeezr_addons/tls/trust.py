"""Writes the CA bundles of the clients and of the proxy. The system trust store is read, and never modified."""

import re
import ssl
from collections.abc import Iterable, Mapping
from pathlib import Path

import certifi

from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import write_private_file
from squeezr_addons.tls import authority

CA_BUNDLE_VARIABLES = ("CODEX_CA_CERTIFICATE", "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
"""Codex reads the first; Claude Code, Gemini CLI and OpenCode the second; most other programs the rest."""

UPSTREAM_PROXY_VARIABLE = "SQUEEZR_COMPANY_PROXY"
"""Has the value that HTTPS_PROXY had before it was pointed at Squeezr."""

_PEM_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


def install_ca(
    home: Path, hosts: Iterable[str], environment: Mapping[str, str], extra_bundle: str = ""
) -> dict[str, str]:
    """Create the CA if needed, and return the variables that add it to the certificates that clients trust."""
    authority.ensure_ca(home, hosts)
    # The proxy rewrites the bundles at each start, and under a service manager it has none of these variables.
    custom_certificates = _collect_other_certificates(home, _list_configured_bundles(home, environment))
    write_private_file(authority.get_custom_bundle_path(home), custom_certificates)
    write_bundles(home, environment, extra_bundle)
    return dict.fromkeys(CA_BUNDLE_VARIABLES, str(authority.get_bundle_path(home)))


def remove_ca(home: Path) -> bool:
    """Delete the CA certificate and key, and return True if the key existed.

    The client bundle keeps the other certificates, since environment variables may still point to it.
    """
    key_path = authority.get_key_path(home)
    bundle_path = authority.get_bundle_path(home)
    has_key = key_path.exists()
    other_certificates = _collect_other_certificates(home, [bundle_path])
    if other_certificates:
        write_private_file(bundle_path, other_certificates)
    key_path.unlink(missing_ok=True)
    authority.get_certificate_path(home).unlink(missing_ok=True)
    return has_key


def write_bundles(home: Path, environment: Mapping[str, str], extra_bundle: str = "") -> None:
    """Write both bundles from the public, system and custom root certificates. Only the clients' includes our CA."""
    if extra_bundle and not _read_certificates(Path(extra_bundle)):
        raise SqueezrError(f"proxy.ca_bundle is {extra_bundle!r}, which is not a readable file of PEM certificates")
    root_files = (certifi.where(), ssl.get_default_verify_paths().openssl_cafile, extra_bundle)
    paths = [Path(file) for file in root_files if file]
    paths += _list_configured_bundles(home, environment)
    paths.append(authority.get_custom_bundle_path(home))
    other_certificates = _collect_other_certificates(home, paths)
    own_certificate = "".join(_read_certificates(authority.get_certificate_path(home)))
    write_private_file(authority.get_upstream_bundle_path(home), other_certificates)
    write_private_file(authority.get_bundle_path(home), other_certificates + own_certificate)


def build_no_proxy_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that exclude a client's loopback requests from HTTPS_PROXY."""
    no_proxy = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    if no_proxy != "*":
        hosts = [host for host in no_proxy.split(",") if host] + ["127.0.0.1", "localhost"]
        no_proxy = ",".join(dict.fromkeys(hosts))
    return {"NO_PROXY": no_proxy, "no_proxy": no_proxy}


def _list_configured_bundles(home: Path, environment: Mapping[str, str]) -> list[Path]:
    """Return the bundles named in `environment`. Our own is replaced by the copy of those that it superseded."""
    paths = []
    for name in (*CA_BUNDLE_VARIABLES, "CURL_CA_BUNDLE"):
        if not environment.get(name):
            continue
        path = Path(environment[name])
        if path == authority.get_bundle_path(home):
            path = authority.get_custom_bundle_path(home)
        paths.append(path)
    return paths


def _collect_other_certificates(home: Path, paths: list[Path]) -> str:
    """Return the certificates in `paths` as PEM text, without duplicates and without our CA."""
    own_certificates = _read_certificates(authority.get_certificate_path(home))
    certificates = dict.fromkeys(pem for path in dict.fromkeys(paths) for pem in _read_certificates(path))
    return "".join(pem for pem in certificates if pem not in own_certificates)


def _read_certificates(path: Path) -> list[str]:
    try:
        text = path.expanduser().read_text("latin-1")
    except OSError:
        return []
    return [f"{pem}\n" for pem in _PEM_CERTIFICATE.findall(text)]
