"""The sections and keys of squeezr.toml, and the environment variables that override them.

Field names are config keys. The loader shows a ValueError from `__post_init__` after the word "expected".
"""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

ENVIRONMENT_VARIABLES = {
    "SQUEEZR_MODE": "compression.mode",
    "SQUEEZR_DISABLED": "compression.disabled",
    "SQUEEZR_DRY_RUN": "compression.dry_run",
    "SQUEEZR_THRESHOLD": "compression.threshold",
    "SQUEEZR_KEEP_RECENT": "compression.keep_recent",
    "SQUEEZR_COMPRESS_CONVERSATION": "compression.compress_conversation",
    "SQUEEZR_CACHE_TTL": "prompt_cache.ttl",
    "SQUEEZR_PORT": "proxy.port",
    "SQUEEZR_MITM_PORT": "proxy.mitm_port",
    "SQUEEZR_ANTHROPIC_UPSTREAM": "upstreams.anthropic",
    "SQUEEZR_OPENAI_UPSTREAM": "upstreams.openai",
    "SQUEEZR_GEMINI_UPSTREAM": "upstreams.gemini",
    "SQUEEZR_CHATGPT_UPSTREAM": "upstreams.chatgpt",
    "SQUEEZR_CODE_ASSIST_UPSTREAM": "upstreams.code_assist",
    "SQUEEZR_BEDROCK_UPSTREAM": "upstreams.bedrock",
    "SQUEEZR_MANTLE_UPSTREAM": "upstreams.mantle",
    "SQUEEZR_VERTEX_UPSTREAM": "upstreams.vertex",
    "SQUEEZR_FOUNDRY_UPSTREAM": "upstreams.foundry",
    "SQUEEZR_LOCAL_UPSTREAM": "local.upstream_url",
    "SQUEEZR_LOCAL_MODEL": "local.compression_model",
}

LAUNCH_VARIABLES = frozenset(name for name, key in ENVIRONMENT_VARIABLES.items() if not key.startswith("proxy."))
"""The variables that apply to one launch. They are stored in its route, not passed to the shared proxy."""

PROJECT_KEYS = frozenset(
    {
        "compression.mode",
        "compression.disabled",
        "compression.dry_run",
        "compression.threshold",
        "compression.skip_tools",
        "compression.keep_recent",
        "compression.stale_turns",
        "compaction.keep_tokens",
        "compaction.retention",
        "compression.compress_conversation",
        "compression.compress_system_prompt",
        "compression.abbreviations",
        "compression.context_notes",
        "compression.tool_desc_compress",
        "compression.tool_desc_expand",
        "adaptive.enabled",
    }
)
"""The only keys that a project file may set, since a cloned repository is untrusted."""

_URL = r"(?i:https?)://(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?(?:/[^\s?#]*)?"
_URL_DESCRIPTION = "a URL such as https://host:port, with no password or query"

Mode = Literal["lossless", "soft", "normal", "aggressive", "critical"]
NonNegativeInt = Annotated[int, Meta(ge=0)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Seconds = Annotated[float, Meta(ge=0)]
TokenLimit = Annotated[int, Meta(ge=100)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
ModelName = Annotated[str, Meta(pattern=r"^[\w.:/@-]+\Z", description="a model's name")]
PolicyRules = tuple[Annotated[str, Meta(pattern=r"\w")], ...]
Url = Annotated[str, Meta(pattern=rf"^{_URL}\Z", description=_URL_DESCRIPTION)]
OptionalUrl = Annotated[str, Meta(pattern=rf"^(?:{_URL})?\Z", description=_URL_DESCRIPTION)]
Hosts = Annotated[
    tuple[Annotated[str, Meta(pattern=r"^(?:[A-Za-z0-9-]+\.)+[A-Za-z]+\Z")], ...],
    Meta(description='a list of host names such as ["api.anthropic.com"]'),
]
Origins = Annotated[
    tuple[Annotated[str, Meta(pattern=r"^[A-Za-z][\w+.-]*://[^\s/*]+/?\Z")], ...],
    Meta(description='a list of origins such as ["http://localhost:3000"]'),
]


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"localhost|127(?:\.\d+){3}|::1|0\.0\.0\.0", host, re.IGNORECASE))


class ProxySettings(Struct, frozen=True):
    port: Port = 8080
    mitm_port: Port = 8081
    intercept_hosts: Hosts = ("api.openai.com", "chatgpt.com")
    cors_origins: Origins = ()
    company_proxy: OptionalUrl = ""
    ca_bundle: str = ""


class UpstreamSettings(Struct, frozen=True):
    anthropic: Url = "https://api.anthropic.com"
    openai: Url = "https://api.openai.com"
    gemini: Url = "https://generativelanguage.googleapis.com"
    chatgpt: Url = "https://chatgpt.com"
    code_assist: Url = "https://cloudcode-pa.googleapis.com"
    # The default endpoint of a cloud depends on the region or resource.
    bedrock: OptionalUrl = ""
    mantle: OptionalUrl = ""
    vertex: OptionalUrl = ""
    foundry: OptionalUrl = ""


_DEFAULT_UPSTREAMS = UpstreamSettings()


class LocalModelSettings(Struct, frozen=True):
    enabled: bool = True
    upstream_url: Url = "http://localhost:11434"
    compression_model: str = "qwen2.5-coder:1.5b"
    dummy_keys: tuple[str, ...] = ("ollama", "lm-studio", "sk-no-key-required", "local", "none")
    """A request with one of these API keys is routed to `upstream_url`."""
    context_tokens: Annotated[int, Meta(ge=1)] = 4096
    """The server's context window, used if a request does not specify one."""


class CompressionSettings(Struct, frozen=True):
    mode: Mode = "normal"
    disabled: bool = False
    dry_run: bool = False
    threshold: NonNegativeInt = 800
    skip_tools: tuple[str, ...] = ()
    keep_recent: NonNegativeInt = 3
    stale_turns: bool = True
    compress_conversation: bool = True
    compress_system_prompt: bool = True
    abbreviations: bool = False
    context_notes: bool = False
    tool_desc_compress: bool = True
    tool_desc_expand: bool = True
    mcp_block_servers: tuple[str, ...] = ()
    mcp_allow_servers: tuple[str, ...] = ()
    edit_subscription_requests: bool = False
    ai_compression: bool = False
    compress_assistant_ai: bool = False
    backend: Literal["default", "auto", "zest", "local", "haiku", "gpt-mini", "gemini-flash"] = "default"


class CompactionSettings(Struct, frozen=True):
    keep_tokens: NonNegativeInt = 25_000
    retention: Literal["recent", "zest"] = "recent"


class PromptCacheSettings(Struct, frozen=True):
    ttl: Literal["auto", "client", "1h"] = "auto"


class AdaptiveSettings(Struct, frozen=True):
    enabled: bool = True


class DropRule(Struct, frozen=True, forbid_unknown_fields=True):
    """Describes lines that a formatter may hide. Patterns match from the start of a line."""

    what: Annotated[str, Meta(pattern=r"^[^\n\r\]]{0,40}\Z")]
    """The marker's noun for one match. Empty for lines that only accompany other hidden lines."""
    line: str
    then: str = ""
    """Matches the continuation lines, which are hidden with the first line."""
    before: str = ""
    """If set, the lines are hidden only when the next line matches this pattern."""
    after: Annotated[int, Meta(ge=0)] = 0
    """The number of leading matches that stay visible."""
    repeated: bool = False
    """Hide only exact duplicates of an earlier match."""
    named: bool = False
    """The line contains a test or package name, so a word such as "error" in it is not a failure."""
    loose: bool = False
    """Other programs print such lines too, so the rule is skipped for chained commands."""
    unless: str = ""
    """Skip the rule if this pattern occurs in the command, which then requests these lines."""


class KeepRule(Struct, frozen=True, forbid_unknown_fields=True):
    """Describes a section of output in which nothing is hidden, such as a failure with its captured output."""

    start: str
    until: str = ""


class Formatter(Struct, frozen=True, forbid_unknown_fields=True):
    """The rules for one program's output. Built-in and custom formatters use the same format."""

    name: str
    commands: tuple[str, ...] = ()
    shape: str = ""
    """Matches a line that identifies this output when a script or a chained command printed it."""
    runs_others: bool = False
    drop: tuple[DropRule, ...] = ()
    keep: tuple[KeepRule, ...] = ()


class CustomFormatter(Formatter, frozen=True, forbid_unknown_fields=True):
    def __post_init__(self) -> None:
        if not (self.commands or self.shape) or not all(map(str.strip, self.commands)):
            raise ValueError(f"formatter {self.name} to have commands, none of them empty, or a shape")
        patterns = [self.shape]
        for drop_rule in self.drop:
            patterns += [drop_rule.line, drop_rule.then, drop_rule.before, drop_rule.unless]
        for keep_rule in self.keep:
            patterns += [keep_rule.start, keep_rule.until]
        for pattern in patterns:
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"a regular expression in formatter {self.name}, not {pattern!r}: {error}") from None


class FormatterSettings(Struct, frozen=True):
    custom: tuple[CustomFormatter, ...] = ()


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """A model's prices in US dollars per million tokens. A missing cache price defaults to the input price."""

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    cache_write_long: Amount | None = None
    large_above: Annotated[int, Meta(ge=1)] | None = None
    """For a prompt of more tokens than this, the prices are multiplied by the two factors below."""
    large_input_factor: Amount = 1
    large_output_factor: Amount = 1


class KeepaliveSettings(Struct, frozen=True):
    """Keepalive requests, which refresh the prompt cache of an idle conversation."""

    enabled: bool = False
    max_usd_per_day: Annotated[float, Meta(ge=0)] = 5.0
    max_idle_minutes: Annotated[int, Meta(ge=1)] = 120


class AiSettings(Struct, frozen=True):
    """AI compression. A project file may not set it, since it controls where text is sent. API keys are not config."""

    deadline_seconds: Annotated[float, Meta(ge=0.1, le=120)] = 10
    min_characters: Annotated[int, Meta(ge=500)] = 1000
    max_tokens: Annotated[int, Meta(ge=500, le=100_000)] = 5000
    min_saving: Annotated[float, Meta(ge=0.1, le=0.9)] = 0.3
    system_prompt: bool = False

    anthropic_model: ModelName = "claude-haiku-4-5"
    openai_model: ModelName = "gpt-6-luna"
    gemini_model: ModelName = "gemini-3.5-flash-lite"
    anthropic_url: Url = _DEFAULT_UPSTREAMS.anthropic
    openai_url: Url = _DEFAULT_UPSTREAMS.openai
    gemini_url: Url = _DEFAULT_UPSTREAMS.gemini


class McpServerSettings(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1)]
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""
    url: Annotated[str, Meta(pattern=r"^(?:(?i:https?)://\S+)?\Z")] = ""
    headers: dict[str, str] = {}

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError(f"either a command or a url for the server {self.name!r}")


class GatewaySettings(Struct, frozen=True):
    """The MCP gateway. A project file may not set it, since it names programs to run."""

    port: Port = 3025
    other_accounts: bool = False
    servers: tuple[McpServerSettings, ...] = ()
    timeout_seconds: Annotated[float, Meta(ge=0.1)] = 120
    log_level: Literal["debug", "info", "warning", "error"] = "warning"
    log_tokens: bool = True

    safe_limit: TokenLimit = 1000
    squeeze_trigger: TokenLimit = 2000
    absolute_max: Annotated[int, Meta(ge=500)] = 8000
    prune: bool = True
    select: bool = True
    ranking: Literal["auto", "lexical"] = "auto"
    embedding_model: str = "all-MiniLM-L6-v2"
    summarise: bool = False
    summary_model: str = ""
    summary_url: Url | None = None
    summary_tokens: Annotated[int, Meta(ge=20)] = 300

    lazy_above: NonNegativeInt = 60
    announce_tools: bool = False

    cache: bool = True
    cache_tools: tuple[str, ...] = ()
    cache_entries: Annotated[int, Meta(ge=1)] = 512
    cache_seconds: Seconds = 600

    blocked_commands: PolicyRules = ("rm -rf", "mkfs", "format")
    blocked_network: PolicyRules = ("0.0.0.0", "169.254.0.0/16", "fd00:ec2::254", "metadata.google.internal")
    approval_commands: PolicyRules = ("DROP", "TRUNCATE", "git push --force")
    approval_seconds: Seconds = 45

    breaker_window: Annotated[int, Meta(ge=1)] = 5
    breaker_failures: Annotated[int, Meta(ge=1)] = 3
    breaker_seconds: Seconds = 15


class StoreSettings(Struct, frozen=True):
    retention_days: Annotated[int, Meta(ge=30)] = 45
    max_mb: Annotated[int, Meta(ge=1)] = 2048


class SummaryCacheSettings(Struct, frozen=True):
    """The cache of model-written summaries. These limits do not apply to the rewrite log."""

    enabled: bool = True
    max_entries: NonNegativeInt = 1000


class Settings(Struct, frozen=True):
    compression: CompressionSettings = CompressionSettings()
    compaction: CompactionSettings = CompactionSettings()
    prompt_cache: PromptCacheSettings = PromptCacheSettings()
    adaptive: AdaptiveSettings = AdaptiveSettings()
    formatters: FormatterSettings = FormatterSettings()
    proxy: ProxySettings = ProxySettings()
    upstreams: UpstreamSettings = UpstreamSettings()
    local: LocalModelSettings = LocalModelSettings()
    store: StoreSettings = StoreSettings()
    cache: SummaryCacheSettings = SummaryCacheSettings()
    ai: AiSettings = AiSettings()
    keep_warm: KeepaliveSettings = KeepaliveSettings()
    gateway: GatewaySettings = GatewaySettings()
    prices: dict[str, Price] = {}


class FallbackSettings(Settings, frozen=True):
    """The settings that apply while a config file is invalid. They allow no new rewrites."""

    error: str = ""
    """Names the file and the key."""
