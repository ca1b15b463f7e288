"""Replays recorded sessions through the real engine, using their recorded timestamps."""
