"""Sends upstream connections through another HTTP proxy, if one is configured."""

import asyncio
import base64
import os
import urllib.request
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote, urlsplit

from mitmproxy import connection, http
from mitmproxy.net.http import url
from mitmproxy.proxy.mode_specs import ReverseMode, UpstreamMode

from squeezr_addons.config.schema import ProxySettings, is_loopback
from squeezr_addons.errors import SqueezrError
from squeezr_addons.loopback import is_own_account
from squeezr_addons.tls.trust import UPSTREAM_PROXY_VARIABLE


@dataclass(frozen=True, slots=True)
class UpstreamProxy:
    scheme: Literal["http", "https"]
    host: str
    port: int
    authorization: str = ""
    """The value of the Proxy-Authorization header, if the proxy URL has credentials."""

    @property
    def origin(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


class ProxyChaining:
    """Must run after `Routing`. mitmproxy's `upstream_auth` is not used, because it overwrites the client's key."""

    def __init__(self, proxy: UpstreamProxy | None) -> None:
        self._proxy = proxy
        self._own_client_ids: set[str] = set()
        """The connections of this OS account. Only they are sent with the proxy's credentials."""

    async def client_connected(self, client: connection.Client) -> None:
        if not (self._proxy and self._proxy.authorization):
            return
        if await asyncio.to_thread(is_own_account, client.peername[:2], client.sockname[:2]):
            self._own_client_ids.add(client.id)

    def client_disconnected(self, client: connection.Client) -> None:
        self._own_client_ids.discard(client.id)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        proxy = self._proxy
        if proxy is None or flow.response:
            return
        mode = flow.client_conn.proxy_mode
        if isinstance(mode, UpstreamMode) and not flow.client_conn.tls:
            self.http_connect_upstream(flow)  # plain HTTP is forwarded without CONNECT
        elif isinstance(mode, ReverseMode | UpstreamMode):
            via = None if _should_connect_directly(flow.request) else (proxy.scheme, (proxy.host, proxy.port))
            if flow.server_conn.via != via:  # `via` persists across the requests of a client connection
                flow.server_conn = connection.Server(address=flow.server_conn.address, via=via)

    def http_connect_upstream(self, flow: http.HTTPFlow) -> None:
        if self._proxy and flow.client_conn.id in self._own_client_ids:
            flow.request.headers["proxy-authorization"] = self._proxy.authorization


def find_upstream_proxy(settings: ProxySettings) -> UpstreamProxy | None:
    """Return the first configured proxy other than Squeezr itself, which may be the system proxy."""
    system_proxies = urllib.request.getproxies()
    proxy_urls = (
        os.environ.get(UPSTREAM_PROXY_VARIABLE),
        settings.company_proxy,
        system_proxies.get("https"),
        system_proxies.get("all"),
    )
    for proxy_url in filter(None, proxy_urls):
        proxy = _parse_proxy_url(proxy_url)
        if not (is_loopback(proxy.host) and proxy.port in (settings.port, settings.mitm_port)):
            return proxy
    return None


def _should_connect_directly(request: http.Request) -> bool:
    return is_loopback(request.host) or bool(urllib.request.proxy_bypass(f"{request.host}:{request.port}"))


def _parse_proxy_url(proxy_url: str) -> UpstreamProxy:
    if "://" not in proxy_url:
        proxy_url = f"http://{proxy_url}"
    try:
        parts = urlsplit(proxy_url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        port = parts.port or url.default_port(parts.scheme) or 0
    except ValueError:  # the message omits `proxy_url`, which can contain a password
        raise SqueezrError(
            "the proxy that HTTPS_PROXY, ALL_PROXY or SQUEEZR_COMPANY_PROXY names must be an http:// or https:// URL"
        ) from None
    authorization = ""
    if parts.username:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        authorization = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    return UpstreamProxy("https" if parts.scheme == "https" else "http", parts.hostname, port, authorization)
