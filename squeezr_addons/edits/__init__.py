"""Reversible edits to the files and settings of other programs."""
