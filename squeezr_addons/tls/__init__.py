"""The certificate authority of the intercepting proxy, the CA bundles that include it, and client TLS settings."""
