"""The TLS settings of the requests that Squeezr sends itself."""

import ssl

from squeezr_addons.tls.context import create_client_context


def test_certificates_are_verified_without_the_strict_checks_that_private_cas_fail():
    context = create_client_context(None)

    assert context.verify_mode == ssl.CERT_REQUIRED
    assert context.check_hostname
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT
