"""The mitmproxy addons, one class per concern. `bundle.py` lists them in order."""
