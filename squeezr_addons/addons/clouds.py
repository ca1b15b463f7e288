"""Finds the upstream of a request for Bedrock, Bedrock Mantle, Vertex AI or Foundry, and replaces its AWS signature."""

import asyncio
import hashlib
import re
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from mitmproxy import http

from squeezr_addons.addons.context import NoUpstreamError, get_flow_context, reject_request
from squeezr_addons.config.schema import UpstreamSettings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.loopback import is_own_account
from squeezr_addons.protocols.clouds import REGION_PATTERN, has_aws_signature, parse_signature_scope
from squeezr_addons.protocols.registry import get_api_keys, is_key_issued_by
from squeezr_addons.store.tables import CloudEndpoint

_BASE_PATHS = {"bedrock": "", "mantle": "/anthropic", "vertex": "/v1", "foundry": "/anthropic"}
_SIGNING_SERVICES = {"bedrock": "bedrock", "mantle": "bedrock-mantle"}
_BEDROCK_KEY_PREFIXES = ("bedrock-api-key-", "ABSK")
_BEDROCK_PREFIXES = ("/model/", "/inference-profiles", "/foundation-models")
_VERTEX_PATH = re.compile(rf"/projects/[^/]+/locations/({REGION_PATTERN})/publishers/anthropic/")
_VERTEX_MULTI_REGIONS = ("us", "eu")
# A launch's AWS credentials sign only these paths.
_SUPPORTED_AWS_PATHS = {
    "bedrock": re.compile(
        r"/model/.+/(?:invoke|invoke-with-response-stream|count-tokens|converse|converse-stream)"
        r"|/(?:inference-profiles|foundation-models)(?:/.+)?"
    ),
    "mantle": re.compile(r"/v1/(?:messages(?:/count_tokens)?|models(?:/[^/]+)?)"),
}
# Other requests than these POSTs and a GET can create or delete an inference profile.
_MODEL_CALL_PATH = re.compile(r"/(?:invoke|invoke-with-response-stream|count[-_]tokens|converse(?:-stream)?|messages)$")
_SIGNATURE_HEADERS = ("authorization", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")


def detect_cloud(
    path: str, headers: Mapping[str, str], upstreams: UpstreamSettings, *, has_known_provider: bool = False
) -> str:
    """Return the cloud of a request whose URL names no provider, or an empty string if it is for none.

    With `has_known_provider`, as for a route or a local model's dummy key, a key without a prefix is not Foundry's.
    """
    keys = get_api_keys(headers)
    if path.startswith(_BEDROCK_PREFIXES):
        return "bedrock"
    if path.startswith(("/projects/", "/v1/projects/")) and "/publishers/anthropic/" in path:
        return "vertex"
    is_signed = has_aws_signature(headers)
    has_aws_credentials = is_signed or any(key.startswith(_BEDROCK_KEY_PREFIXES) for key in keys)
    has_default_upstream = upstreams.anthropic == UpstreamSettings().anthropic
    if path.startswith("/anthropic/"):
        if has_aws_credentials:
            return "mantle"
        return "foundry" if upstreams.foundry or has_default_upstream else ""
    if path.startswith("/v1/messages") and has_default_upstream:
        if has_aws_credentials:
            return "mantle"
        # Foundry's keys have no prefix, while those of most other services start with `sk-`.
        if upstreams.foundry and keys and not has_known_provider and not any(key.startswith("sk-") for key in keys):
            return "foundry"
    return "bedrock" if is_signed and has_default_upstream else ""


def resolve_cloud_url(
    cloud: str, endpoint: CloudEndpoint | None, path: str, headers: Mapping[str, str], upstreams: UpstreamSettings
) -> tuple[str, str]:
    """Return the base URL for a request to `cloud` and the path relative to it, or raise NoUpstreamError.

    `endpoint` is the launch's, and None on the plain port.
    """
    base_path = _BASE_PATHS[cloud]
    if endpoint is None and path.startswith(f"{base_path}/"):
        path = path.removeprefix(base_path)
    bare_path = path.partition("?")[0]
    supported_paths = _SUPPORTED_AWS_PATHS.get(cloud)
    if supported_paths and (not supported_paths.fullmatch(bare_path) or "/../" in f"{unquote(bare_path)}/"):
        raise NoUpstreamError(f"the path {bare_path} is not supported for {cloud}; only model calls and lists are")
    if endpoint and endpoint.base_url:
        return endpoint.base_url, path
    configured_url: str = getattr(upstreams, cloud).rstrip("/")
    if configured_url:
        return configured_url if urlsplit(configured_url).path else configured_url + base_path, path
    if cloud == "vertex":
        host = _get_vertex_host(bare_path, headers, is_launch=endpoint is not None)
    else:
        host = _get_regional_host(cloud, endpoint, bare_path, headers)
    return f"https://{host}{base_path}", path


def _get_vertex_host(path: str, headers: Mapping[str, str], *, is_launch: bool) -> str:
    match = _VERTEX_PATH.match(path)
    if not match:
        raise NoUpstreamError(f"expected a path /projects/P/locations/REGION/publishers/anthropic/..., got {path}")
    if not is_launch and not all(is_key_issued_by("gemini", key) for key in get_api_keys(headers)):
        raise NoUpstreamError(
            "this token is not one of Google's, so it was not sent to Vertex AI. Launch the client with"
            " `squeezr run --`, or set SQUEEZR_VERTEX_UPSTREAM to the service that it belongs to"
        )
    location = match[1]
    if location == "global":
        return "aiplatform.googleapis.com"
    if location in _VERTEX_MULTI_REGIONS:
        return f"aiplatform.{location}.rep.googleapis.com"
    return f"{location}-aiplatform.googleapis.com"


def _get_regional_host(cloud: str, endpoint: CloudEndpoint | None, path: str, headers: Mapping[str, str]) -> str:
    """Return the host for the launch's Foundry resource or AWS region. A signature's own region has priority."""
    scope = parse_signature_scope(headers) if cloud in _SIGNING_SERVICES else None
    location = scope.region if scope else endpoint and endpoint.location
    if not location:
        missing_value = "Foundry resource" if cloud == "foundry" else "AWS region"
        raise NoUpstreamError(
            f"the {missing_value} of this request is unknown. Launch the client with `squeezr run --`,"
            f" or set SQUEEZR_{cloud.upper()}_UPSTREAM to its endpoint"
        )
    if cloud == "foundry":
        return f"{location}.services.ai.azure.com"
    if cloud == "mantle":
        return f"bedrock-mantle.{location}.api.aws"
    service = "bedrock-runtime" if path.startswith("/model/") else "bedrock"
    return f"{service}.{location}.amazonaws.com"


class AwsSigning:
    """Must run after every addon that changes a request."""

    async def request(self, flow: http.HTTPFlow) -> None:
        if flow.response:
            return
        try:
            await replace_aws_signature(flow)
        except SqueezrError as error:
            reject_request(flow, 403, str(error))


async def replace_aws_signature(flow: http.HTTPFlow) -> None:
    """Sign `flow.request` with its launch's credentials, if the client signed it. Raise SqueezrError if that fails.

    The client's signature covers the proxy's address and the original body, so it is never valid upstream.
    """
    context = get_flow_context(flow)
    request = flow.request
    if context.cloud not in _SIGNING_SERVICES or not has_aws_signature(request.headers):
        return
    from squeezr_addons.service.aws_signer import SigningRequest, request_signature

    signer = context.route.signer
    if signer is None or context.cloud not in context.route.clouds:
        raise SqueezrError(
            "this request has an AWS signature, which only its own launch can replace. Launch the client with"
            " `squeezr run --`, or use a Bedrock API key (AWS_BEARER_TOKEN_BEDROCK)"
        )
    is_model_call = request.method == "POST" and _MODEL_CALL_PATH.search(request.path.partition("?")[0])
    if request.method != "GET" and not is_model_call:
        raise SqueezrError(f"a launch's AWS credentials sign only model calls and lists, not this {request.method}")
    scope = parse_signature_scope(request.headers)
    if scope is None:
        raise SqueezrError("the Authorization header is not an AWS4-HMAC-SHA256 signature with a valid region")
    client = flow.client_conn
    if not await asyncio.to_thread(is_own_account, client.peername[:2], client.sockname[:2]):
        raise SqueezrError("a launch's AWS credentials sign only the requests of its own OS account")
    headers = {
        name.lower(): value
        for name, value in request.headers.items()
        if name.lower().startswith(("x-amz", "content-type")) and name.lower() not in _SIGNATURE_HEADERS
    }
    headers["host"] = request.host_header or request.host
    headers["x-amz-content-sha256"] = hashlib.sha256(request.raw_content or b"").hexdigest()
    signing_request = SigningRequest(
        request.method, request.url, headers, _SIGNING_SERVICES[context.cloud], scope.region, scope.access_key_id
    )
    signed_headers = await asyncio.to_thread(request_signature, signer, signing_request)
    for name in _SIGNATURE_HEADERS:
        request.headers.pop(name, None)
        if name in signed_headers:
            request.headers[name] = signed_headers[name]
