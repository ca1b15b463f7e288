"""The HTTP client that calls a model backend, within the deadline and the rate limits."""

import logging
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from squeezr_addons import rawjson
from squeezr_addons.ai.backends import BACKEND_APIS, Backend, BackendRequest, BackendResponse
from squeezr_addons.ai.rate_limits import CircuitBreaker, edit_limiter_state, get_remaining_seconds
from squeezr_addons.config.schema import is_loopback
from squeezr_addons.protocols.models import Usage
from squeezr_addons.store.store import Store
from squeezr_addons.tls.context import create_client_context

# A call that misses the deadline continues in the background for this long, so that its usage is recorded and a cold
# model finishes loading.
_GRACE_SECONDS = 30
_MIN_REMAINING_TIME_RATIO = 0.1
_MAX_RESPONSE_BYTES = 1 << 20
_ERRORS_AFTER_SENDING = (httpx2.ReadTimeout, httpx2.ReadError, httpx2.RemoteProtocolError)
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

logger = logging.getLogger(__name__)


class NoResponseError(Exception):
    """No response was obtained. The message becomes `Outcome.reason`."""


class BackendError(Exception):
    """An HTTP call failed. The message never quotes the response, which could echo the key or the text."""


class _HttpStatusError(BackendError):
    """The backend returned an error status, so the call is not billed."""


class RateLimitedClient:
    """Makes the backend calls for one request. They share one deadline, `timeout_seconds` after `started_at`."""

    def __init__(
        self,
        store: Store,
        backend: Backend,
        started_at: float,
        timeout_seconds: float,
        record_usage: Callable[[Usage], None],
    ) -> None:
        self.backend = backend
        self._store = store
        self._timeout_seconds = timeout_seconds
        self._deadline = started_at + timeout_seconds
        self._record_usage = record_usage

    def send_request(self, request: BackendRequest) -> BackendResponse:
        """Return the response to `request`. Raise NoResponseError on a limit, a timeout or a backend failure."""
        remaining_seconds = self._deadline - time.monotonic()
        if remaining_seconds < self._timeout_seconds * _MIN_REMAINING_TIME_RATIO:
            raise NoResponseError("deadline")
        call_timeout_seconds = remaining_seconds + _GRACE_SECONDS
        self._acquire_slot(call_timeout_seconds)
        # Socket timeouts bound neither the DNS lookup nor a slowly streamed response, so the call runs in a thread.
        future: Future[BackendResponse] = Future()
        threading.Thread(target=self._run_request, args=(request, call_timeout_seconds, future), daemon=True).start()
        try:
            response = future.result(self._deadline - time.monotonic())
        except TimeoutError:
            # The backend is not at fault if earlier texts of the same request used most of the time.
            if remaining_seconds > self._timeout_seconds / 2:
                self._record_failure(f"no response within {self._timeout_seconds:g} s")
            raise NoResponseError("deadline") from None
        except BackendError as error:
            self._record_failure(str(error))
            raise NoResponseError("backend failed") from None
        with edit_limiter_state(self._store) as state:
            state.breakers.pop(self.backend.name, None)
        return response

    def _acquire_slot(self, timeout_seconds: float) -> None:
        """Register a call that lasts at most `timeout_seconds`, or raise NoResponseError if a limit forbids it."""
        with edit_limiter_state(self._store) as state:
            now = self._store.clock()
            if state.breakers.get(self.backend.name, CircuitBreaker()).get_open_seconds(now):
                raise NoResponseError("breaker open")
            if self.backend.is_local:
                if get_remaining_seconds(*state.local_call, now):
                    raise NoResponseError("busy")  # a queue would let one conversation delay another
                state.local_call = (now, timeout_seconds)
            elif not state.cloud.try_acquire_call(now):
                raise NoResponseError("rate limit")

    def _release_slot(self) -> None:
        if self.backend.is_local:
            with edit_limiter_state(self._store) as state:
                state.local_call = (0.0, 0.0)

    def _run_request(self, request: BackendRequest, timeout_seconds: float, future: Future[BackendResponse]) -> None:
        try:
            try:
                response = _call_backend(self.backend, request, timeout_seconds, self._record_usage)
            finally:
                self._release_slot()
            future.set_result(response)
        except Exception as error:  # re-raised in the calling thread, if it is still waiting
            future.set_exception(error)

    def _record_failure(self, message: str) -> None:
        logger.warning("AI compression: %s", message)
        with edit_limiter_state(self._store) as state:
            breaker = state.breakers.setdefault(self.backend.name, CircuitBreaker())
            breaker.record_failure(message, self._store.clock())


def _call_backend(
    backend: Backend, request: BackendRequest, timeout_seconds: float, record_usage: Callable[[Usage], None]
) -> BackendResponse:
    """Return the response to one HTTP call, or raise BackendError. Pass any billable usage to `record_usage`.

    A cloud call that was sent may be billed even if its usage never arrives, so its maximum usage is then recorded.
    """
    api = BACKEND_APIS[backend.name]
    usage = None if backend.is_local else request.estimate_max_usage()
    try:
        body = rawjson.decode_json(_post_request(backend, request, timeout_seconds))
        usage = api.read_usage(body) or usage
        return api.parse_response(body)
    except _HttpStatusError:
        usage = None
        raise
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        if not isinstance(error, _ERRORS_AFTER_SENDING):
            usage = None
        raise BackendError(f"no response from {backend.url} ({type(error).__name__})") from None
    except _PARSE_ERRORS:
        raise BackendError(f"the response from {backend.url} does not match the API of {backend.name}") from None
    finally:
        if usage:
            record_usage(usage)


def _post_request(backend: Backend, request: BackendRequest, timeout_seconds: float) -> bytes:
    """Return the response body. Raise BackendError on an error status, or if the body is too large or too slow."""
    http_request = BACKEND_APIS[backend.name].build_request(backend, request)
    deadline = time.monotonic() + timeout_seconds
    body = bytearray()
    with httpx2.stream(
        "POST",
        backend.url.rstrip("/") + http_request.path,
        content=rawjson.encode_json(http_request.body),
        headers=http_request.headers | {"content-type": "application/json", "accept-encoding": "identity"},
        timeout=timeout_seconds,
        verify=_create_ssl_context(backend.network.ca_file),
        proxy=select_proxy(backend.url, backend.network.proxy_url, backend.network.proxy_authorization),
        trust_env=False,  # HTTPS_PROXY may point to Squeezr itself
    ) as response:
        if response.status_code != 200:
            hint = _get_status_hint(backend, response.status_code)
            raise _HttpStatusError(f"{backend.url} returned status {response.status_code}{hint}")
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > _MAX_RESPONSE_BYTES:
                raise BackendError(f"the response from {backend.url} exceeds {_MAX_RESPONSE_BYTES} bytes")
            if time.monotonic() > deadline:
                raise BackendError(f"the response from {backend.url} did not end within {timeout_seconds:.0f} s")
    return bytes(body)


def select_proxy(url: str, proxy_url: str, authorization: str) -> httpx2.Proxy | None:
    """Return the upstream proxy at `proxy_url`, or None if that is empty or the host of `url` bypasses it."""
    parts = urlsplit(url)
    if not proxy_url or is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return httpx2.Proxy(proxy_url, headers={"proxy-authorization": authorization} if authorization else None)


def _get_status_hint(backend: Backend, status: int) -> str:
    if status == 404 and backend.is_local:
        return f"; run `ollama pull {backend.model}`"
    if status == 404:
        return f"; check the model name {backend.model}"
    if status in (401, 403):
        return "; check the key"
    return ""


@cache
def _create_ssl_context(ca_file: Path | None) -> ssl.SSLContext:
    """Return a cached context, since loading the certificates is the slowest local step of a call."""
    return create_client_context(ca_file)
