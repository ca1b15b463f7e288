import random

import pytest

from squeezr_addons.config.schema import Settings, StoreSettings
from squeezr_addons.services import resolve_policy
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import Overrides


@pytest.mark.parametrize(
    ("override_mode", "variables", "expected_mode"),
    [(None, {}, "normal"), ("soft", {}, "soft"), ("soft", {"SQUEEZR_MODE": "normal"}, "normal")],
)
def test_mode_override_applies_unless_the_launch_sets_a_mode(override_mode, variables, expected_mode):
    policy = resolve_policy(Settings(), Overrides(mode=override_mode), variables, Store(None))
    assert policy.settings.compression.mode == expected_mode


def test_bypass_and_a_full_store_pause_rewrites():
    store = Store(None)
    settings = Settings(store=StoreSettings(max_mb=1))
    assert resolve_policy(settings, Overrides(), {}, store).pause_reason == ""
    assert resolve_policy(settings, Overrides(bypass=True), {}, store).pause_reason == "bypass"
    store.originals.put_texts({"1": random.Random(0).randbytes(2_000_000).hex()})
    assert resolve_policy(settings, Overrides(), {}, store).pause_reason == "store full"
