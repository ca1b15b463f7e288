"""The request handlers of the control API.

Every account on this host can reach the port. So changes and per-request records require the control token, and
totals are redacted without it. Starlette runs the synchronous handlers in worker threads, off the proxy's event loop.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import asdict
from datetime import date
from functools import wraps
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from squeezr_addons import rawjson
from squeezr_addons.accounting.models import Period, PeriodUnit
from squeezr_addons.accounting.usage_store import UsageStatistics, load_project_names
from squeezr_addons.config.schema import Mode
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service.runtime import compute_token_proof, is_control_token, parse_bearer_token
from squeezr_addons.service.updates import check_updates
from squeezr_addons.services import Lifecycle, Services
from squeezr_addons.web import reports

type Endpoint = Callable[[Request], Awaitable[Response]]
type _MetricType = type[CounterMetricFamily | GaugeMetricFamily]
type _MetricDefinitions = tuple[tuple[_MetricType, str, str, str], ...]

RESPONSE_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
# Maps each boolean flag's name in the API to its field in the stored overrides.
OVERRIDE_FIELD_BY_FLAG = {"bypass": "bypass", "ai_compression": "ai", "native_compact": "native_compact"}

# These fields contain per-request records, or the names of projects, tools and MCP servers.
_PRIVATE_FIELDS = frozenset({"project", "by_project", "by_tool", "context", "last_request", "latest"})
_RESTART_CHALLENGE = "restart"
_MAX_BODY_BYTES = 4096
_MAX_RECORD_ID = 1 << 62
_POLL_INTERVAL_SECONDS = 0.5

# Each entry is (metric type, name, field of `Totals`, help text). A saving can decrease, so it is a gauge.
_PER_MODEL_METRICS: _MetricDefinitions = (
    (CounterMetricFamily, "requests", "requests", "Model calls"),
    (CounterMetricFamily, "failed_requests", "failed", "Model calls that failed"),
    (CounterMetricFamily, "binding_errors", "binding_errors", "Thinking-binding errors"),
    (CounterMetricFamily, "sent_tokens", "tokens_after", "Input tokens as sent"),
    (CounterMetricFamily, "cache_read_tokens", "cache_read", "Tokens read from the prompt cache"),
    (CounterMetricFamily, "cache_write_tokens", "cache_write", "Tokens written to the prompt cache"),
    (CounterMetricFamily, "output_tokens", "output", "Output tokens"),
    (CounterMetricFamily, "cost_usd", "cost_usd", "What the clients' calls cost"),
)
_TOTAL_METRICS: _MetricDefinitions = (
    (CounterMetricFamily, "shortened_blocks", "shortened", "Blocks that were rewritten"),
    (CounterMetricFamily, "expands", "expands", "Originals that a model asked for"),
    (CounterMetricFamily, "spend_usd", "spend_usd", "What Squeezr's own calls cost"),
    (GaugeMetricFamily, "net_usd", "net_usd", "Money saved, less Squeezr's own spend"),
)


class _HistoryQuery(Struct, forbid_unknown_fields=True):
    span: PeriodUnit = "all"
    back: Annotated[int, Meta(ge=0, le=10_000)] = 0


class PageQuery(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=500)] = 50
    before: Annotated[int, Meta(ge=1, le=_MAX_RECORD_ID)] | None = None


class _CarriedQuery(Struct, forbid_unknown_fields=True):
    skip: Annotated[int, Meta(ge=0)] = 0


class _FlagUpdate(Struct, forbid_unknown_fields=True):
    enabled: bool | None = None
    """If omitted, the flag is toggled."""


class _ConfigUpdate(Struct, forbid_unknown_fields=True):
    mode: Mode | UnsetType | None = UNSET
    """None removes the override, so that the mode in the user's config file applies."""
    bypass: bool | UnsetType = UNSET
    ai_compression: bool | UnsetType = UNSET
    native_compact: bool | UnsetType = UNSET


# Requests and responses


def get_services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


def _get_lifecycle(request: Request) -> Lifecycle:
    lifecycle: Lifecycle = request.app.state.lifecycle
    return lifecycle


def build_json_response(value: Any, status: int = 200) -> Response:
    return Response(rawjson.encode_json(value), status, RESPONSE_HEADERS, "application/json")


def parse_query[T](request: Request, schema: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), schema, strict=False)
    except msgspec.ValidationError as error:
        raise HTTPException(400, f"bad query: {error}") from None


async def parse_body[T](request: Request, schema: type[T]) -> T:
    """Return the JSON body of `request` as a `schema`. An empty body counts as an empty object."""
    body = await request.body()
    if len(body) > _MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than the limit of {_MAX_BODY_BYTES} bytes, got {len(body)}")
    try:
        return msgspec.json.decode(body.decode("utf-8-sig").strip() or "{}", type=schema)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"bad body: {error}") from None


def parse_record_id(request: Request) -> int:
    """Return the `id` path parameter. If it is invalid or too large, return 0, which matches no record."""
    text = request.path_params["id"]
    if text.isdecimal() and len(text) < len(str(_MAX_RECORD_ID)):
        return int(text)
    return 0


def _require_record[T](value: T | None) -> T:
    if value is None:
        raise HTTPException(404, "there is no such request, or it is no longer kept")
    return value


# Authentication


def _has_token(request: Request) -> bool:
    token = parse_bearer_token(request.headers.get("authorization", ""))
    return is_control_token(get_services(request).home, token)


def require_token(request: Request) -> None:
    """Raise HTTPException 401 unless `request` has the control token."""
    if not _has_token(request):
        raise HTTPException(401, "this needs the control token, from the file `token` in Squeezr's home")


def _protect_with_token(endpoint: Endpoint) -> Endpoint:
    @wraps(endpoint)
    async def handle_request(request: Request) -> Response:
        require_token(request)
        return await endpoint(request)

    return handle_request


def _redact_unless_authorized(request: Request, report: Any) -> Any:
    """Return `report`, with its private fields set to None unless `request` has the control token."""
    if _has_token(request):
        return report
    return _redact_private_fields(report)


def _redact_private_fields(report: Any) -> Any:
    if isinstance(report, list):
        return [_redact_private_fields(item) for item in report]
    if not isinstance(report, dict):
        return report
    redacted: dict[str, Any] = {}
    for key, value in report.items():
        if key in _PRIVATE_FIELDS:
            redacted[key] = None
        elif key.startswith("by_"):
            # The keys of a breakdown come from requests, and a model may be named "project".
            redacted[key] = value
        else:
            redacted[key] = _redact_private_fields(value)
    return redacted


# Statistics and requests


def get_stats(request: Request) -> Response:
    report = reports.build_stats_report(get_services(request).store)
    return build_json_response(_redact_unless_authorized(request, report))


def get_history(request: Request) -> Response:
    query = parse_query(request, _HistoryQuery)
    report = reports.build_history_report(get_services(request).store, Period(query.span, query.back))
    return build_json_response(_redact_unless_authorized(request, report))


def list_requests(request: Request) -> Response:
    require_token(request)
    query = parse_query(request, PageQuery)
    records = reports.build_request_list(get_services(request).store, query.limit, query.before)
    return build_json_response({"requests": records})


def get_request(request: Request) -> Response:
    require_token(request)
    report = reports.build_request_report(get_services(request).store, parse_record_id(request))
    return build_json_response(_require_record(report))


def get_request_changes(request: Request) -> Response:
    require_token(request)
    changes = reports.build_changes_report(get_services(request).store, parse_record_id(request))
    return build_json_response({"changes": _require_record(changes)})


def get_carried_changes(request: Request) -> Response:
    require_token(request)
    query = parse_query(request, _CarriedQuery)
    report = reports.build_carried_report(get_services(request).store, parse_record_id(request), query.skip)
    return build_json_response(_require_record(report))


# Configuration and process control


def get_config(request: Request) -> Response:
    return build_json_response(_read_config_with_errors(request))


@_protect_with_token
async def update_config(request: Request) -> Response:
    update = await parse_body(request, _ConfigUpdate)
    await run_in_threadpool(_apply_overrides, get_services(request), msgspec.to_builtins(update))
    return await run_in_threadpool(get_config, request)


def get_flag(name: str, request: Request) -> Response:
    config = _read_config_report(get_services(request))
    return build_json_response({"enabled": config[name]})


def create_flag_endpoint(name: str) -> Endpoint:
    """Return the endpoint that sets or toggles the flag `name`."""

    @_protect_with_token
    async def update_flag(request: Request) -> Response:
        update = await parse_body(request, _FlagUpdate)
        is_enabled = await run_in_threadpool(_set_flag, get_services(request), name, update.enabled)
        return build_json_response({"enabled": is_enabled})

    return update_flag


@_protect_with_token
async def request_stop(request: Request) -> Response:
    _get_lifecycle(request).request_stop()
    return build_json_response({"stopping": True}, 202)


@_protect_with_token
async def request_restart(request: Request) -> Response:
    """Restart the proxy. The response has the next process's token, and the proof that identifies that process."""
    next_token = await run_in_threadpool(_get_lifecycle(request).request_restart)
    port = request.url.port or 0
    proof = compute_token_proof(next_token, port, _RESTART_CHALLENGE)
    return build_json_response({"restarting": True, "token": next_token, "proof": proof}, 202)


@_protect_with_token
async def get_update_status(_: Request) -> Response:
    update_status = await run_in_threadpool(check_updates)
    return build_json_response(asdict(update_status))


def _read_config_report(services: Services) -> reports.Report:
    return reports.build_config_report(services.home, services.store, services.settings.get_settings())


def _read_config_with_errors(request: Request) -> reports.Report:
    """Return the config report, with a problem for each invalid config file. Only the token reveals the path."""
    services = get_services(request)
    errors = services.settings.list_errors()
    if errors and not _has_token(request):
        errors = ["A config file is invalid; `squeezr status` in its directory names the key"]
    report = _read_config_report(services)
    problems = [f"{error}. No new rewrites until this is fixed." for error in errors]
    return report | {"problems": [*problems, *report["problems"]]}


def _set_flag(services: Services, name: str, value: bool | None) -> bool:
    """Set the flag `name` to `value`, or toggle it if `value` is None. Return its new value."""
    with services.store.database.begin_transaction():
        if value is None:
            # The config report may wait for Ollama, so it is not built inside the transaction.
            overrides = services.store.overrides.get_overrides()
            if name == "ai_compression":
                value = not overrides.is_ai_enabled(services.settings.get_settings())
            else:
                value = not getattr(overrides, name)
        _apply_overrides(services, {name: value})
    return value


def _apply_overrides(services: Services, values: dict[str, Any]) -> None:
    """Store `values`, which are keyed by their names in the API."""
    fields = {OVERRIDE_FIELD_BY_FLAG.get(name, name): value for name, value in values.items()}
    services.store.overrides.update_overrides(**fields)


# Server-sent events


async def stream_events(request: Request) -> Response:
    return StreamingResponse(_generate_events(request), headers=RESPONSE_HEADERS, media_type="text/event-stream")


async def _generate_events(request: Request) -> AsyncIterator[bytes]:
    yield b"retry: 1000\n\n"
    poller = _StorePoller(request)
    while True:
        try:
            events = await run_in_threadpool(poller.poll_events)
        except SqueezrError as error:
            events = _encode_event("trouble", {"error": str(error)})
            poller = _StorePoller(request)
        if events:
            yield events
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


class _StorePoller:
    """Detects changes for one event stream. It polls, because hooks, gateways and commands also write to the store."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._services = get_services(request)
        self._config: object = None
        self._usage_version: object = None

    def poll_events(self) -> bytes:
        """Return the encoded `config` and `stats` events for what has changed since the previous call."""
        store = self._services.store
        events = b""
        config = _read_config_with_errors(self._request)
        if config != self._config:
            self._config = config
            events += _encode_event("config", config)
        latest_records = UsageStatistics(store).list_recent_records(1)
        today = date.fromtimestamp(store.clock())
        usage_version = (latest_records, load_project_names(store), today, store.retention.get_generation())
        if usage_version != self._usage_version:
            self._usage_version = usage_version
            stats = _redact_unless_authorized(self._request, reports.build_stats_report(store))
            events += _encode_event("stats", stats)
        return events


def _encode_event(name: str, data: reports.Report) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), rawjson.encode_json(data))


# Prometheus metrics


def get_metrics(request: Request) -> Response:
    """Return the all-time statistics in the Prometheus text format."""
    body = generate_latest(_UsageCollector(get_services(request)))
    return Response(body, 200, RESPONSE_HEADERS, CONTENT_TYPE_PLAIN_0_0_4)


class _UsageCollector(Collector):
    def __init__(self, services: Services) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        summary = UsageStatistics(self._services.store).get_summary(Period("all"))
        config = _read_config_report(self._services)
        for metric_type, name, field, help_text in _PER_MODEL_METRICS:
            values = {
                model: getattr(totals, field)
                for model, totals in summary.by_model.items()
                if totals.is_priced or field != "cost_usd"
            }
            yield _build_labelled_metric(metric_type, name, help_text, "model", values)
        for metric_type, name, field, help_text in _TOTAL_METRICS:
            if summary.totals.is_priced or field != "net_usd":
                yield metric_type(f"squeezr_{name}", help_text, getattr(summary.totals, field))
        saved_tokens = {technique: saving.tokens for technique, saving in summary.by_technique.items()}
        yield _build_labelled_metric(GaugeMetricFamily, "saved_tokens", "Input tokens saved", "technique", saved_tokens)
        miss_counts = {reason: cost.count for reason, cost in summary.misses.items()}
        yield _build_labelled_metric(CounterMetricFamily, "cache_misses", "Prompt cache misses", "cause", miss_counts)
        flags = {name: config[name] for name in OVERRIDE_FIELD_BY_FLAG}
        yield _build_labelled_metric(GaugeMetricFamily, "switch", "1 where a switch is on", "name", flags)


def _build_labelled_metric(
    metric_type: _MetricType, name: str, help_text: str, label: str, values: Mapping[str, float]
) -> Metric:
    metric = metric_type(f"squeezr_{name}", help_text, labels=[label])
    for label_value, value in values.items():
        metric.add_metric([label_value.encode(errors="backslashreplace").decode()], value)
    return metric
