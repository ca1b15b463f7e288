"""The objects that all requests of a proxy process share, and the policy that every entry point applies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from squeezr_addons.config.loader import SettingsCache
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation.models import Policy
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import Overrides


def resolve_policy(settings: Settings, overrides: Overrides, variables: Mapping[str, str], store: Store) -> Policy:
    """Return the policy for `settings`, with the runtime `overrides` and the size limit of `store` applied.

    `variables` are those of the client's launch. If they set SQUEEZR_MODE, `overrides.mode` is ignored.
    """
    if overrides.mode and "SQUEEZR_MODE" not in variables:
        settings = replace(settings, compression=replace(settings.compression, mode=overrides.mode))
    is_store_full = store.retention.get_size_mb() >= settings.store.max_mb
    return Policy(settings, overrides.bypass, is_store_full=is_store_full)


class Services:
    def __init__(self, home: Path) -> None:
        # Imported here because the hook loads this module and needs neither.
        from squeezr_addons.accounting.recorder import Recorder
        from squeezr_addons.conversation.engine import Engine

        self.home = home
        self.settings = SettingsCache(home)
        self.store = Store(home)
        self.engine = Engine(self.store)
        self.recorder = Recorder(self.engine)


class Lifecycle(Protocol):
    """Stops or restarts the proxy process. Both methods return immediately and may be called from any thread."""

    def request_stop(self) -> None: ...

    def request_restart(self) -> str:
        """Return the control token that the next process will have."""
