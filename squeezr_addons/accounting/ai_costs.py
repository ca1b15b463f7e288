"""Creates AI compressors whose model calls are recorded as costs. Import it only when AI compression is enabled."""

from dataclasses import dataclass

from msgspec.structs import replace

from squeezr_addons.accounting.models import Origin
from squeezr_addons.accounting.usage_store import UsageStore
from squeezr_addons.ai.backends import Backend, NetworkConfig
from squeezr_addons.ai.compressor import TECHNIQUE, Compressor
from squeezr_addons.config.schema import Price, Settings
from squeezr_addons.pricing import get_rates
from squeezr_addons.protocols.models import Usage
from squeezr_addons.store.store import Store

EXPECTED_LATER_CALLS = 10
"""The number of later calls in a conversation that are expected to include a tool result."""

_ZERO_PRICE = Price(input=0, output=0)


@dataclass(frozen=True, slots=True)
class AiCostTracker:
    store: Store
    settings: Settings
    origin: Origin
    target_model: str = ""
    """The model that receives the compressed text."""

    def record_usage(self, backend: Backend, usage: Usage) -> None:
        prices = {backend.model: _ZERO_PRICE} if backend.is_local else self.settings.prices
        UsageStore(self.store).record_spend(TECHNIQUE, backend.model, usage, prices, self.origin)

    def is_cost_effective(self, backend: Backend, usage: Usage, saved_tokens: int) -> bool:
        """Return True if `usage` costs less than `saved_tokens` would. False if either model has no price."""
        backend_rates = get_rates(backend.model, self.settings.prices)
        target_rates = get_rates(self.target_model, self.settings.prices)
        if backend_rates is None or target_rates is None:
            return False
        saved_usd = saved_tokens * (target_rates.write + EXPECTED_LATER_CALLS * target_rates.read)
        return backend_rates.compute_cost(usage) < saved_usd


def create_proxy_compressor(
    store: Store, settings: Settings, origin: Origin, model: str, network: NetworkConfig
) -> Compressor:
    """Return a compressor for one request to `model`."""
    return Compressor(store, settings, AiCostTracker(store, settings, origin, model), network)


def create_gateway_compressor(
    store: Store, settings: Settings, origin: Origin, model: str = "", url: str | None = None
) -> Compressor | None:
    """Return a compressor for one tool call, or None if an override or a setting disables it.

    `model` and `url` override those of `[local]`. The backend is always local: the gateway does not know which model
    receives a result, so it cannot show that a cloud call is cost-effective.
    """
    overrides = store.overrides.get_overrides()
    compression = settings.compression
    if overrides.ai is False or overrides.bypass or compression.disabled or compression.dry_run:
        return None
    local = replace(
        settings.local,
        compression_model=model or settings.local.compression_model,
        upstream_url=url or settings.local.upstream_url,
    )
    settings = replace(settings, local=local, compression=replace(compression, backend="local"))
    return Compressor(store, settings, AiCostTracker(store, settings, origin))
