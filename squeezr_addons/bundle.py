"""The addon list, in order. This file also loads in stock `mitmdump -s` and `mitmweb -s`."""

from squeezr_addons.addons.access_control import AccessControl, ConnectionLimit, Cors
from squeezr_addons.addons.cache_barrier import CacheBarrier
from squeezr_addons.addons.cache_keepalive import CacheKeepalive
from squeezr_addons.addons.clouds import AwsSigning
from squeezr_addons.addons.compression import Compression
from squeezr_addons.addons.control_api import HealthEndpoint, HookEndpoint, WebAppForwarder
from squeezr_addons.addons.lifecycle import Listeners, ProcessLifecycle, StoreMaintenance
from squeezr_addons.addons.mcp_filter import McpFilter
from squeezr_addons.addons.port_holding import PortHolding
from squeezr_addons.addons.request_pipeline import RequestPipeline, create_worker_pool
from squeezr_addons.addons.retry import RejectionRetry
from squeezr_addons.addons.routing import ProjectDetection, Routing
from squeezr_addons.addons.stats import Stats
from squeezr_addons.addons.upstream_proxy import ProxyChaining, find_upstream_proxy
from squeezr_addons.addons.websocket import WebSocketCalls
from squeezr_addons.services import Services
from squeezr_addons.system import get_home_directory

services = Services(get_home_directory())
lifecycle = ProcessLifecycle(services)
upstream_proxy = find_upstream_proxy(services.settings.get_settings().proxy)
keepalive = CacheKeepalive(services, upstream_proxy)
workers = create_worker_pool()

# The stages of a model call. The first three share one worker-thread call, and `stats` runs after the response.
cache_barrier = CacheBarrier(services)
mcp_filter = McpFilter(services)
compression = Compression(services, workers)
stats = Stats(services, on_record=keepalive.schedule_keepalive)
pipeline = RequestPipeline(services, workers, stages=[cache_barrier, mcp_filter, compression])

addons = [
    # Listeners and access control
    PortHolding(services.home),
    Listeners(services, upstream_proxy),
    ConnectionLimit(),
    Cors(services),
    AccessControl(services),
    lifecycle,
    # /squeezr/*
    HealthEndpoint(services, lifecycle),
    HookEndpoint(services),
    WebAppForwarder(services, lifecycle),
    # Upstream and settings
    Routing(services),
    ProxyChaining(upstream_proxy),
    ProjectDetection(services),
    # Model calls
    pipeline,
    WebSocketCalls(services, pipeline, stats),
    RejectionRetry(upstream_proxy),
    cache_barrier,
    mcp_filter,
    compression,
    AwsSigning(),
    stats,
    # Background tasks
    keepalive,
    StoreMaintenance(services),
]
