"""The base class of errors that are shown to the user."""


class SqueezrError(Exception):
    """An error that the user can fix. The message states the cause and is shown unchanged."""
