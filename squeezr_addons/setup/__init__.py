"""Persistent installation: `setup`, `uninstall`, `doctor` and `discover`."""
