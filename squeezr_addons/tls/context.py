"""The TLS settings of the requests that Squeezr sends itself."""

import ssl
from pathlib import Path


def create_client_context(ca_file: str | Path | None, ca_directory: str | None = None) -> ssl.SSLContext:
    """Return a context that verifies certificates as mitmproxy does. Without CAs, it trusts those of the system."""
    context = ssl.create_default_context(cafile=ca_file, capath=ca_directory)
    # Python 3.13 turned this flag on, and mitmproxy does not use it. Many private CAs fail its checks.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
