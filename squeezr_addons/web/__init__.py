"""The control API and the dashboard."""
