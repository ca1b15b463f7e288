"""Formatters hide the routine lines in the output of known commands."""
