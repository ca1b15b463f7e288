"""Compresses a text with a model. Applies every guard in order, and returns a rewrite only if all of them pass."""

import logging
import re
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol

from squeezr_addons import rawjson
from squeezr_addons.ai import backends, prompts, rate_limits
from squeezr_addons.ai.backends import DIRECT_NETWORK, ZEST, Backend, BackendRequest, NetworkConfig, NoBackendError
from squeezr_addons.ai.client import NoResponseError, RateLimitedClient
from squeezr_addons.ai.prompts import CompressionTask, LineSelectionTask, RejectedError, SummaryTask
from squeezr_addons.compression import validation, zest_lines
from squeezr_addons.compression.lossy.excerpt import Excerpt, RuleContext
from squeezr_addons.compression.markers import MARKER_PREFIX
from squeezr_addons.compression.secrets import has_credential
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.config.schema import Settings
from squeezr_addons.protocols.models import Usage, compute_identity
from squeezr_addons.store.store import Store

TECHNIQUE = "AI"
ACCEPTED = "accepted"
REJECTED = "rejected"
CACHED = "cached"

_MAX_ZEST_CHARACTERS = 400_000
_MAX_CHARACTERS_PER_TOKEN = 10
# The context must also hold line numbers, two responses and the correction, with a less efficient tokenizer.
_CONTEXT_SIZE_FACTOR = 2.5
_MAX_SUBJECT_LENGTH = 200
# The shares of a text's tokens that Zest selects, tried in order until the rewrite is small enough.
_ZEST_BUDGET_SHARES = (0.25, 0.12, 0.06, 0.03)
_MAX_STRUCTURED_RATIO = 0.3
# Deflate reduces a log to about a quarter and prose to about half. Ids and hashes compress less.
_MAX_LOG_DEFLATE_RATIO = 0.5
_MAX_PROSE_DEFLATE_RATIO = 0.62

# Broader than `has_credential`: a false positive costs one saving, but a false negative leaks a secret.
_CREDENTIAL = re.compile(
    r"(?:passw(?:or)?d|passphrase|secret|(?:api|access|private)[-_ ]?key|[-_]token|cookie)"
    r"[\"']?[ \t]{0,3}[:=][ \t]{0,3}\S"
    r"|\btoken=\S|\bauthorization: |-----BEGIN ",
    re.IGNORECASE,
)
_PROMPT_INJECTION = re.compile(
    r"\b(?:ignore|disregard|forget|override)\b[^.\n]{0,40}\b(?:instructions?|prompts?|the above)\b"
    r"|\b(?:note|message|instructions?) (?:to|for) (?:the |any )?(?:ai|llm|assistant|summari[sz]er|language model)\b"
    r"|\b(?:if you are|you are now) an? (?:ai|llm|assistant|language model)\b|\bwhen (?:you )?summari[sz](?:e|ing) this"
    r"|<\|im_(?:start|end)\|>|\[/?INST\]",
    re.IGNORECASE,
)

logger = logging.getLogger(__name__)


class CostTracker(Protocol):
    def record_usage(self, backend: Backend, usage: Usage) -> None: ...

    def is_cost_effective(self, backend: Backend, usage: Usage, saved_tokens: int) -> bool:
        """Return True if `saved_tokens` are worth more than `usage` costs on `backend`."""


class Outcome(NamedTuple):
    reason: str
    rewrite: str | None = None


class Compressor:
    """Compresses the texts of one request, which share one deadline."""

    technique = TECHNIQUE

    def __init__(
        self, store: Store, settings: Settings, cost_tracker: CostTracker, network: NetworkConfig = DIRECT_NETWORK
    ) -> None:
        self.store = store
        self._settings = settings
        self._cost_tracker = cost_tracker
        self._network = network
        self._started_at = time.monotonic()

    def compress_text(
        self,
        text: str,
        context: RuleContext,
        *,
        subject: str = "",
        baseline: str = "",
        summary_tokens: int = 0,
        is_tool_result: bool = True,
    ) -> Outcome:
        """Return a rewrite of `text`, or the reason why there is none. Blocks until the deadline at most; never raises.

        `text` must not be file content. The rewrite's markers name `context.original_id`, so the caller must store the
        original. `subject` describes the text, such as "output of `make`". `baseline` is the rewrite to improve on,
        and defaults to `text`. A nonzero `summary_tokens` limits the length of a summary. Zest leaves a text
        unchanged unless `is_tool_result`.
        """
        try:
            skip_reason = self._get_skip_reason(text)
            if skip_reason:
                return Outcome(skip_reason)
            if not is_tool_result and self._is_zest:
                return Outcome("not a tool result")
            outcome = self._try_compress_text(text, context, subject, count_tokens(baseline or text), summary_tokens)
            self._record_outcome(outcome.reason, context.original_id)
            return outcome
        except Exception:  # a bug or a full disk must not fail the request
            logger.exception("AI compression failed, so the text is sent without it")
            return Outcome("failed")

    def record_expand(self, original_id: str) -> None:
        rate_limits.record_ai_expand(self.store, original_id)

    @cached_property
    def _client(self) -> RateLimitedClient:
        backend = backends.select_backend(self._settings, self.store.home, self._network)
        record_usage = partial(self._cost_tracker.record_usage, backend)
        timeout_seconds = self._settings.ai.deadline_seconds
        return RateLimitedClient(self.store, backend, self._started_at, timeout_seconds, record_usage)

    @property
    def _is_zest(self) -> bool:
        try:
            return self._client.backend.name == ZEST
        except NoBackendError:
            return False

    def _get_skip_reason(self, text: str) -> str:
        """Return the reason why `text` is not sent to a model, or ""."""
        config = self._settings.ai
        if len(text) < config.min_characters:
            return "small"
        is_large = len(text) > config.max_tokens * _MAX_CHARACTERS_PER_TOKEN or count_tokens(text) > config.max_tokens
        # Zest has no context window and costs nothing, so only its time limits the size.
        if is_large and (len(text) > _MAX_ZEST_CHARACTERS or not self._is_zest):
            return "large"
        governor = rate_limits.load_limiter_state(self.store).governor
        now = self.store.clock()
        if governor.get_pause_seconds(now) or len(text) < governor.get_min_length(config.min_characters, now):
            return "governor"
        return screen_text(text)

    def _record_outcome(self, reason: str, original_id: str) -> None:
        with rate_limits.edit_limiter_state(self.store) as state:
            state.outcomes[reason] = state.outcomes.get(reason, 0) + 1
            if reason == ACCEPTED:
                state.governor.record_acceptance(original_id, self.store.clock())
            elif reason == REJECTED:
                state.governor.record_rejection(self.store.clock())

    def _try_compress_text(
        self, text: str, context: RuleContext, subject: str, baseline_tokens: int, summary_tokens: int
    ) -> Outcome:
        max_tokens = int(baseline_tokens * (1 - self._settings.ai.min_saving))
        if may_have_credential(subject):
            subject = ""
        max_summary_tokens = min(max_tokens, summary_tokens or max_tokens)
        task = _create_task(text, context, subject[:_MAX_SUBJECT_LENGTH], max_summary_tokens)
        if count_tokens(task.build_minimal_rewrite()) > max_tokens:
            return Outcome("nothing to gain")
        if self._is_zest:
            if not isinstance(task, LineSelectionTask):
                return Outcome("needs a summary")
            return _select_with_zest(task, text, context, max_tokens)
        try:
            return self._run_cached_task(task, max_tokens, baseline_tokens - max_tokens)
        except NoResponseError as error:
            return Outcome(str(error))
        except NoBackendError as error:
            logger.warning("AI compression: %s", error)
            return Outcome("no backend")

    def _run_cached_task(self, task: CompressionTask, max_tokens: int, min_saved_tokens: int) -> Outcome:
        """Return the outcome of `task` from the response cache or the model. A rejection is cached as ""."""
        cache = self._settings.cache
        backend = self._client.backend
        min_saving = self._settings.ai.min_saving
        key = compute_identity(backend.name, backend.model, task.instructions, task.prompt, min_saving)
        cached_response = self.store.ai_responses.get_response(key) if cache.enabled else None
        if cached_response:
            try:
                return Outcome(CACHED, _build_checked_rewrite(task, rawjson.decode_json(cached_response), max_tokens))
            except RejectedError:
                return Outcome("rejected before")
        response_text, rewrite = self._run_task(task, max_tokens, min_saved_tokens)
        if cache.enabled:
            self.store.ai_responses.put_response(key, rawjson.encode_json(response_text), cache.max_entries)
        return Outcome(ACCEPTED if rewrite else REJECTED, rewrite)

    def _run_task(self, task: CompressionTask, max_tokens: int, min_saved_tokens: int) -> tuple[str, str | None]:
        """Return the model's response and its rewrite, or ("", None). A rejected response is retried once."""
        context_tokens = int(self._settings.ai.max_tokens * _CONTEXT_SIZE_FACTOR)
        request = BackendRequest(task.instructions, (task.prompt,), task.max_tokens, context_tokens, task.schema)
        backend = self._client.backend
        total_usage = Usage()
        for is_retry in (False, True):
            usage = request.estimate_max_usage()
            total_usage = Usage(total_usage.uncached + usage.uncached, output=total_usage.output + usage.output)
            if not (backend.is_local or self._cost_tracker.is_cost_effective(backend, total_usage, min_saved_tokens)):
                if is_retry:
                    break
                raise NoResponseError("would not pay")
            response = self._client.send_request(request)
            try:
                if not response.is_complete:
                    raise RejectedError("That was too long, and was cut off. Give a much shorter answer.")
                return response.text, _build_checked_rewrite(task, response.text, max_tokens)
            except RejectedError as error:
                rejected_text = response.text[: request.max_tokens * _MAX_CHARACTERS_PER_TOKEN].strip() or "(nothing)"
                request = replace(request, turns=(task.prompt, rejected_text, f"{error}\nAnswer again, in full."))
        return "", None


def screen_text(text: str) -> str:
    """Return the reason why the content of `text` must not be sent to a model, or ""."""
    if MARKER_PREFIX in text:
        return "squeezed before"
    if may_have_credential(text):
        return "secret"
    if validation.has_diff_or_migration(text):
        return "file content"
    if _is_structured(text):
        return "structured"
    if _is_dense(text):
        return "dense"
    if _PROMPT_INJECTION.search(text):
        return "addresses a model"
    return ""


def may_have_credential(text: str) -> bool:
    """Return True if `text` has a detected credential, a name that suggests one, or a bare high-entropy value."""
    if _CREDENTIAL.search(text) or has_credential(text):
        return True
    # `has_secret` scans only a prefix, so long lines are passed in overlapping windows.
    size = validation.MAX_SCAN_LENGTH
    windows = (line[start : start + size] for line in text.split("\n") for start in range(0, len(line), size // 2))
    return any(map(validation.has_secret, windows))


def _is_structured(text: str) -> bool:
    lines = text.split("\n")
    structured_length = sum(len(lines[index]) for index in prompts.find_structured_lines(lines))
    return structured_length > _MAX_STRUCTURED_RATIO * len(text)


def _is_dense(text: str) -> bool:
    data = text.encode(errors="replace")
    max_ratio = _MAX_PROSE_DEFLATE_RATIO if prompts.is_prose(text) else _MAX_LOG_DEFLATE_RATIO
    return len(zlib.compress(data)) > max_ratio * len(data)


def _create_task(text: str, context: RuleContext, subject: str, summary_tokens: int) -> CompressionTask:
    """Return a summary task for continuous prose with no line that must stay verbatim, or else a line selection."""
    excerpt = Excerpt(text, context)
    is_prose = prompts.is_prose(text)
    if (
        is_prose
        and prompts.is_continuous_text(excerpt.lines)
        and not excerpt.protected_indexes
        and not prompts.find_structured_lines(excerpt.lines)
    ):
        return SummaryTask(text, context, subject, summary_tokens)
    return LineSelectionTask(text, context, subject, is_prose_text=is_prose)


def _select_with_zest(task: LineSelectionTask, text: str, context: RuleContext, max_tokens: int) -> Outcome:
    """Return the outcome of `task` with the largest of Zest's selections whose rewrite is within `max_tokens`."""
    lines = text.split("\n")
    token_counts = [count_tokens(line) + 1 for line in lines]
    ranking = zest_lines.rank_lines(zest_lines.score_lines(lines, context), token_counts)
    optional_ranking = [index for index in ranking if index in task.optional_indexes]
    for share in _ZEST_BUDGET_SHARES:
        indexes = zest_lines.select_within_budget(optional_ranking, token_counts, share * sum(token_counts))
        with suppress(RejectedError):
            rewrite = task.build_selection_rewrite(indexes)
            if count_tokens(rewrite) <= max_tokens:
                return Outcome(ACCEPTED, rewrite)
    return Outcome(REJECTED)


def _build_checked_rewrite(task: CompressionTask, response: str, max_tokens: int) -> str:
    """Return the rewrite for `response`. Raise RejectedError if it is invalid or exceeds `max_tokens`."""
    if has_credential(response):  # the response is cached
        raise RejectedError("That has a key or password, and the text has none.")
    rewrite = task.build_rewrite(response)
    if count_tokens(rewrite) > max_tokens:
        raise RejectedError("That keeps too much. Keep half as much.")
    return rewrite
