"""Squeezr: a local proxy that lowers the bill of AI coding agents."""

__version__ = "0.2.0"
