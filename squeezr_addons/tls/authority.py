"""Creates and locates the user's CA, whose name constraints permit only the intercepted hosts.

`cryptography` and `filelock` are imported inside functions, since most commands need only the paths.
"""

from __future__ import annotations

import datetime
import ipaddress
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from squeezr_addons.system import ensure_private_file, write_private_file

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec

CA_COMMON_NAME = "Squeezr local CA"

_VALIDITY_PERIOD = datetime.timedelta(days=5 * 365)
_BACKDATE_PERIOD = datetime.timedelta(days=3)
_EXPIRY_MARGIN = datetime.timedelta(days=7)
_ALL_IP_NETWORKS = ("0.0.0.0/0", "::/0")


def get_ca_directory(home: Path) -> Path:
    """Return the directory of the CA files, which is also mitmproxy's `confdir`."""
    return home / "mitmproxy"


def get_key_path(home: Path) -> Path:
    """Return the file with the private key and the certificate. mitmproxy requires this file name."""
    return get_ca_directory(home) / "mitmproxy-ca.pem"


def get_dh_parameters_path(home: Path) -> Path:
    return get_ca_directory(home) / "mitmproxy-dhparam.pem"


def get_certificate_path(home: Path) -> Path:
    return get_ca_directory(home) / "squeezr-ca.pem"


def get_bundle_path(home: Path) -> Path:
    """Return the bundle for clients that accept only one file: the previously trusted certificates, then ours."""
    return get_ca_directory(home) / "squeezr-bundle.pem"


def get_upstream_bundle_path(home: Path) -> Path:
    """Return the bundle with which the proxy verifies upstream servers."""
    return get_ca_directory(home) / "upstream-bundle.pem"


def get_custom_bundle_path(home: Path) -> Path:
    """Return the copy of the certificates that the CA bundle variables named when the CA was installed."""
    return get_ca_directory(home) / "company-bundle.pem"


def ensure_ca(home: Path, hosts: Iterable[str]) -> bool:
    """Create a CA for exactly `hosts` unless a valid one exists. Return True if it is new, and so not yet trusted."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from filelock import FileLock

    # An empty name constraint would permit every name.
    permitted_hosts = sorted({host.lower() for host in hosts}) or ["invalid"]
    with FileLock(ensure_private_file(home / "ca.lock"), mode=0o600):
        certificate = load_ca_certificate(home)
        if certificate and get_permitted_hosts(certificate) == permitted_hosts and not _is_near_expiry(certificate):
            write_private_file(get_certificate_path(home), _encode_pem(certificate))
            return False
        key = ec.generate_private_key(ec.SECP256R1())
        key_pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ).decode()
        certificate_pem = _encode_pem(_build_certificate(key, permitted_hosts))
        write_private_file(get_key_path(home), key_pem + certificate_pem)
        write_private_file(get_certificate_path(home), certificate_pem)
    return True


def load_ca_certificate(home: Path) -> x509.Certificate | None:
    """Return the CA certificate, or None if its file is missing or invalid."""
    from cryptography import x509

    try:
        return x509.load_pem_x509_certificate(get_key_path(home).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def get_permitted_hosts(certificate: x509.Certificate) -> list[str]:
    from cryptography import x509

    hosts = []
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.NameConstraints):
            hosts += [str(name.value) for name in extension.value.permitted_subtrees or ()]
    return hosts


def _is_near_expiry(certificate: x509.Certificate) -> bool:
    return certificate.not_valid_after_utc < datetime.datetime.now(datetime.UTC) + _EXPIRY_MARGIN


def _encode_pem(certificate: x509.Certificate) -> str:
    from cryptography.hazmat.primitives import serialization

    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def _build_certificate(key: ec.EllipticCurvePrivateKey, hosts: list[str]) -> x509.Certificate:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, CA_COMMON_NAME)])
    now = datetime.datetime.now(datetime.UTC)
    key_usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=True,
        crl_sign=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    name_constraints = x509.NameConstraints(
        permitted_subtrees=[x509.DNSName(host) for host in hosts],
        excluded_subtrees=[x509.IPAddress(ipaddress.ip_network(network)) for network in _ALL_IP_NETWORKS],
    )
    return (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _BACKDATE_PERIOD)
        .not_valid_after(now + _VALIDITY_PERIOD)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(key_usage, critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(name_constraints, critical=True)
        .sign(key, hashes.SHA256())
    )
