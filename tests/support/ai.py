"""A scripted mock of all four backend APIs, and a harness that calls it through the real compressor."""

import json
from collections import deque

import msgspec

from squeezr_addons.accounting.ai_costs import create_proxy_compressor
from squeezr_addons.accounting.models import Origin
from squeezr_addons.ai.backends import NetworkConfig
from squeezr_addons.ai.rate_limits import get_ai_status
from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.config.schema import Settings
from tests.support.stores import open_separate_store
from tests.support.upstream import MockResponse, Upstream

INPUT_TOKENS = 700
OUTPUT_TOKENS = 11


def build_backend_response(path, text, is_complete=True):
    if path == "/api/chat":
        body = {"message": {"content": text}, "done_reason": "stop" if is_complete else "length"}
        body |= {"prompt_eval_count": INPUT_TOKENS, "eval_count": OUTPUT_TOKENS}
    elif path == "/v1/messages":
        body = {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn" if is_complete else "max_tokens"}
        body["usage"] = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    elif path == "/v1/chat/completions":
        body = {"choices": [{"message": {"content": text}, "finish_reason": "stop" if is_complete else "length"}]}
        body["usage"] = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    else:
        candidate = {"content": {"parts": [{"text": text}]}, "finishReason": "STOP" if is_complete else "MAX_TOKENS"}
        usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS - 4, "thoughtsTokenCount": 4}
        body = {"candidates": [candidate], "usageMetadata": usage}
    return MockResponse(json.dumps(body).encode())


class ScriptedBackend(Upstream):
    def __init__(self):
        super().__init__(self._handle_request)
        self.set_responses("[2]")

    def set_responses(self, *responses):
        """Queue `responses`: texts, MockResponses, or functions from a request to either. The last one repeats."""
        self._responses = deque(responses)

    def _handle_request(self, request):
        response = self._responses.popleft() if len(self._responses) > 1 else self._responses[0]
        if callable(response):
            response = response(request)
        return build_backend_response(request.path, response) if isinstance(response, str) else response


class AiHarness:
    def __init__(self, home, url):
        self.home = home
        self.now = 1_800_000_000.0
        urls = {f"{provider}_url": url for provider in ("anthropic", "openai", "gemini")}
        self._sections = {"local": {"upstream_url": url}, "ai": urls | {"deadline_seconds": 60}}
        self.update_settings("compression", backend="local")
        self.reopen_store()

    def reopen_store(self):
        self.store = open_separate_store(self.home, lambda: self.now)

    def update_settings(self, section, **values):
        self._sections.setdefault(section, {}).update(values)

    @property
    def settings(self):
        return msgspec.convert(self._sections, Settings)

    @property
    def status(self):
        return get_ai_status(self.store, self.settings)

    def create_compressor(self, target_model="claude-opus-4-6", **network):
        return create_proxy_compressor(self.store, self.settings, Origin(), target_model, NetworkConfig(**network))

    def compress_text(self, text, **options):
        """Compress `text` with a new compressor, as a separate request would."""
        return self.create_compressor(**options).compress_text(text, RuleContext(self.store.originals.compute_id(text)))
