"""Routes by origin, for clients that can use any number of providers.

Each origin is one upstream of the launch's route, and a request keeps its whole path. It can therefore reach only
the origin that the client chose, whichever settings or model selected it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from squeezr_addons.clients.base import LaunchConfig
from squeezr_addons.config.schema import is_loopback
from squeezr_addons.rawjson import Json
from squeezr_addons.system import write_private_file

# The APIs that clients know by name, so that no settings file states their URLs.
PUBLIC_ORIGINS = (
    "https://api.anthropic.com",
    "https://api.openai.com",
    "https://generativelanguage.googleapis.com",
    "https://openrouter.ai",
    "https://api.deepseek.com",
    "https://api.mistral.ai",
    "https://api.x.ai",
)
_ORIGIN = re.compile(r"(https?)://([a-z0-9.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?(?=/|$)", re.IGNORECASE)
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_OLLAMA_ORIGINS = ("http://localhost:11434", "http://127.0.0.1:11434")


def split_origin(url: str) -> tuple[str, str]:
    """Return the normalized origin of `url` and the rest. The origin is empty unless `url` is a plain HTTP URL."""
    match = _ORIGIN.match(url)
    if not match:
        return "", url
    scheme = match[1].lower()
    origin = f"{scheme}://{match[2].lower()}"
    if match[3] and match[3] != _DEFAULT_PORTS[scheme]:
        origin += f":{match[3]}"
    return origin, url[match.end() :]


def build_upstreams(urls: Iterable[str]) -> dict[str, str]:
    """Return the distinct origins of `urls`, by a provider name that is valid in a route's path."""
    upstreams: dict[str, str] = {}
    for origin in dict.fromkeys(split_origin(url)[0] for url in urls):
        if origin in _OLLAMA_ORIGINS and "local" not in upstreams:
            upstreams["local"] = origin
        elif origin:
            upstreams[re.sub(r"[:/\[\]]", "_", origin.replace("://", "_"))] = origin
    return upstreams


def build_proxy_urls(upstreams: Mapping[str, str], launch_config: LaunchConfig) -> dict[str, str]:
    """Return the route's URL for each origin in `upstreams`, except for the proxy's own origin."""
    proxy_port = split_origin(launch_config.base_url)[0].rpartition(":")[2]
    proxy_urls = {}
    for provider, origin in upstreams.items():
        host, _, port = origin.partition("://")[2].rpartition(":")
        if not (port == proxy_port and is_loopback(host.strip("[]"))):
            proxy_urls[origin] = launch_config.get_provider_url(provider)
    return proxy_urls


def iter_base_urls(settings: Json) -> Iterator[str]:
    """Yield every string in `settings`, at any depth, whose key is `baseUrl` or ends with `_BASE_URL`."""
    if isinstance(settings, list):
        for item in settings:
            yield from iter_base_urls(item)
    elif isinstance(settings, Mapping):
        for key, value in settings.items():
            if isinstance(value, str) and (key == "baseUrl" or key.endswith("_BASE_URL")):
                yield value.strip()
            else:
                yield from iter_base_urls(value)


def write_fetch_script(
    upstreams: Mapping[str, str], launch_config: LaunchConfig, source: str, variables: Mapping[str, str | None]
) -> Path:
    """Write `redirect_fetch.mjs` followed by the JavaScript `source`, and return the file's path.

    At the first model request, the script sets the client's environment `variables`. None unsets one.
    """
    config = json.dumps({"routes": build_proxy_urls(upstreams, launch_config), "variables": variables})
    template = Path(__file__).with_name("redirect_fetch.mjs").read_text(encoding="utf-8")
    path = launch_config.temp_directory / "squeezr.mjs"
    write_private_file(path, template.replace("SQUEEZR_CONFIG", config) + source)
    return path
