"""Finds the protected lines of a text, which no lossy rule or model may remove, and checks that a rewrite has them."""

import re
import string
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

from squeezr_addons.compression.markers import MARKER_PREFIX
from squeezr_addons.compression.secrets import compute_entropy, has_credential
from squeezr_addons.compression.text_scan import Keywords, Prefilter, split_lines

MAX_SCAN_LENGTH = 1000
"""Only this many characters of a line are searched, which bounds the cost of a huge line."""
_MAX_CODE_LINE_LENGTH = 500
_MAX_SUBSTRING_SEARCHES = 2000

_FAILURE = re.compile(
    r"^\s*(?:(?i:error|fatal|panic|fehler|erreur|errore|ошибка)\b(?!::|[-_./])|FAIL|--- FAIL|E {3}|[✗✘×✖●] |not ok\b)"
    r"|: (?:fatal )?error\b|\b(?:ERROR|FATAL|CRITICAL|FAILED|FAILURE|FAIL)\b|\bERR!|\bpanicked at |错误[:：]|エラー"
    r"|(?<![\w.])(?=[\w.]*(?:Error|Exception): )|\blevel\W{1,3}(?:error|fatal)|\[(?:error|fatal|crit)\]"
    r"|\berror(?:\[\w+\]| [A-Z]+\d+)?:(?!:)|\d\s+error\s|\tfail\t|\b[Ff]ailed (?:to|with)\b|Segmentation fault"
    r"|(?<=[\d\]Z] )(?:Error|(?i:fehler|erreur|errore|ошибка))\b(?!::|[-_./])|\bSEVERE\b|\[ERR\]"
    r"|Permission denied|No such file|command not found|\b[Ee]xit(?:ed with)? (?:[Cc]ode|status):? -?[1-9]"
)
_FAILURE_OR_EXIT_STATUS = re.compile(
    r"\b(?:error|Error|ERROR|FAIL|FAILED|FAILURE|[Ff]ailed|[Ff]atal|FATAL|panic|panicked|Traceback)\b"
    r"|(?:Error|Exception)\b|^\s*(?:E {3}|[✗✘×] )|\b[Ee]xit(?:ed with)? (?:code|status)"
)
# For rules that do not know the program: any error word counts, unless it is part of an identifier or a path.
_ERROR_WORD = re.compile(
    r"(?<![\w/.-])(?:fail(?:s|ed|ing|ure)?|err|error(?:ed)?|timeout|timed[ _]out|denied|refused|crashed|killed|aborted"
    r"|fehler|fehlgeschlagen|erreur|errore|ошибка)(?![\w/=-]|\.\w)",
    re.IGNORECASE,
)
# Source code contains the error messages that it can print, so in search results only these formats count.
_FAILURE_IN_CODE = re.compile(r": (?:fatal )?error\b|\bpanicked at |(?<=[\d\]Z] )(?:ERROR|FATAL)\b")
_PASSED_TEST = re.compile(r"\s*(?:[✓✔√] |ok \d|--- PASS|=== (?:RUN|CONT|PAUSE)|\(pass\) |test \S+ \.\.\. ok$)")
_TOTALS = re.compile(
    r"\b\d+ (?:passed|failed|passing|failing|failures?|errors|problems?|vulnerabilities|files? changed)\b"
    r"|^\s*(?:test result:|Tests?(?: Suites| Files)?:?\s+\d|Ran \d+ tests?|Total\b|BUILD (?:SUCC|FAIL))"
)
_STACK_FRAME = re.compile(
    r"\s*(?:Traceback \(most|File \".+\", line \d|at \S.*(?::\d+\)?|\((?:Native Method|<anonymous>)\)|:line \d+)\s*$"
    r"|goroutine \d+ \[|\S+\.go:\d+(?: \+0x\w+)?\s*$|Caused by:|stack backtrace:|#\d+ +0x|(?:from )?\S+\.rb:\d+:in "
    r"|\d+: +(?:0x\w+ - |<?\w+::)|#\d+ \S+\.php\(\d+\): |(?:\(\w+ [\d.]+\) )?\S+\.(?:exs?|erl):\d+: \S+/\d+\s*$)"
)
_TRUNCATION = re.compile(
    r"\d{1,12} (?:tokens|bytes|chars|characters|lines) truncated|\b(?:[Oo]utput truncated|[Tt]runcated output)\b"
)

_PEM = re.compile(r"-----(BEGIN|END) [A-Z ]+-----")
_KEY_CANDIDATE = re.compile(r"[\w+/=.-]{16}|://")
_BARE_VALUE = re.compile(r"(?:^|[\s\"'=])([A-Za-z0-9+_-]{32,100}+)={0,2}(?:$|[\s\"',])")
# The minimum entropy of a secret, in bits per character.
_BARE_KEY_BITS = 4.6

_MIGRATION = re.compile(
    r"\b(?:CREATE|ALTER|DROP) (?:TABLE|(?:UNIQUE )?INDEX|TYPE|SCHEMA)\b|\bop\.(?:create_table|add_column|drop_)"
    r"|\bmigrations\.(?:CreateModel|AddField|RunSQL)|\b(?:ActiveRecord::|Ecto\.)Migration\b"
    r"|\b(?:create|alter|drop) (?:table|(?:unique )?index) (?:if (?:not )?exists )?"
    r"\S{1,100}(?: ?[(;]| (?:add|drop|on) )"
)
_DIFF = re.compile(r"^(?:diff --git |@@ -\d+(?:,\d+)? \+\d)", re.MULTILINE)
HUNK_HEADER = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_GENERATED = re.compile(
    r"(?:^|/)(?:(?:uv|poetry|pdm|Pipfile|Cargo|yarn|bun|deno|composer|Gemfile|Podfile|pubspec|flake|mix|pixi)\.lock"
    r"|(?:package|pnpm)-lock\.(?:json|yaml)|packages\.lock\.json|\.terraform\.lock\.hcl|go(?:\.work)?\.sum"
    r"|npm-shrinkwrap\.json|Package\.resolved)$|(?:^|/)(?:__generated__|node_modules)/"
    r"|(?:\.min\.(?:js|css)|\.(?:js|css)\.map|\.pb(?:\.gw)?\.(?:go|cc|h)|_pb2(?:_grpc)?\.pyi?|\.tsbuildinfo)$"
)
_KEY_TOKEN = re.compile(
    r"\b[a-z]{2,10}://[^\s\"'<>)\]]++"  # URLs
    r"|(?<![\w./\\~@-])(?:[A-Za-z]:)?[\w.~@-]*+(?:[/\\][\w.@-]++)++(?::\d+)*"  # paths
    r"|(?<![\w.-])[\w-]++\.[a-z]{1,4}(?::\d+)+"  # file locations
    r"|\b(?:[A-Z]{1,8}-?\d{3,}(?:-\d+)?|E[A-Z]{4,}|ERR_[A-Z_]+|[A-Z]\w{0,60}(?:Error|Exception))\b"  # codes
    r"|\b(?:HTTP|[Ss]tatus|[Cc]ode)[ :=]{1,2}\d{1,3}\b"
)
_NOT_A_PATH = re.compile(r"[A-Za-z]+/[A-Za-z]+|[\d/.:]+")

# The patterns above run only on lines with a keyword, so each of their alternatives needs one. A test checks this.
FAILURE_KEYWORDS = Keywords(
    "err|fatal|panic|fehler|ошибка|fail|e   |✗|✘|×|✖|●|not ok|crit|错误|エラー|exception|segmentation fault"
    "|permission denied|no such file|command not found|exit|severe"
)
TOTALS_KEYWORDS = Keywords(" pass| fail| errors| problem| vulnerabilities| changed|test|total|build ")
FRAME_KEYWORDS = Keywords('traceback (|file "|at |goroutine |.go:|caused by:|backtrace:|#| - |.rb:|::|.php(|.ex|.erl:')
SECRET_KEYWORDS = Keywords(
    "sk-|k_live_|ghp_|gho_|ghu_|ghs_|ghr_|github_pat_|glpat-|xox|akia|asia|aiza|.eyj|://|-----begin |-----end "
    "|key|secret|token|passw|credential|bearer|authorization"
)
TRUNCATION_KEYWORDS = Keywords("truncated")
MIGRATION_KEYWORDS = Keywords("create|alter |drop|op.add_column|migration")
_DIFF_KEYWORDS = Keywords("diff --git |@@ -")
BARE_KEY_RUN = (f"{string.ascii_letters}{string.digits}+_-".encode(), 32, 2**_BARE_KEY_BITS)


def find_failure(line: str) -> str:
    """Return `line` from where it reports a failure, or "". The text before that is a timestamp or a location."""
    line = line[:MAX_SCAN_LENGTH]
    match = FAILURE_KEYWORDS.has_match(line) and _FAILURE.search(line)
    if not match:
        return ""
    if _PASSED_TEST.match(line):  # The match is in a test's name, unless another program wrote into this line.
        return find_failure_in_code(line)
    return line[match.start() :].strip()


def find_failure_in_code(line: str) -> str:
    """Like `find_failure`, for a `line` that may be source code."""
    match = len(line) < _MAX_CODE_LINE_LENGTH and _FAILURE_IN_CODE.search(line)
    if not match:
        return ""
    return line[match.start() :].strip()


def has_failure_or_exit_status(line: str) -> bool:
    return bool(_FAILURE_OR_EXIT_STATUS.search(line))


def has_error_word(text: str) -> bool:
    return bool(_ERROR_WORD.search(text))


def find_truncation_notice(line: str) -> str:
    """Return a client's notice in `line` that it truncated the output, or "". Without it, counts would mislead."""
    match = "runcated" in line and _TRUNCATION.search(line)
    if not match:
        return ""
    return match[0]


def has_totals(line: str) -> bool:
    return len(line) < MAX_SCAN_LENGTH and bool(_TOTALS.search(line))


def has_secret(line: str) -> bool:
    """Return True if `line` has a named secret, or a long value with high entropy."""
    line = line[:MAX_SCAN_LENGTH]
    if not _KEY_CANDIDATE.search(line):  # Much faster than the checks below.
        return False
    if has_named_secret(line):
        return True
    return any(_has_high_entropy(value, _BARE_KEY_BITS) for value in _BARE_VALUE.findall(line))


def has_named_secret(text: str) -> bool:
    """Return True if `text` has a key in a known format, or a high-entropy value after a word such as "token"."""
    return SECRET_KEYWORDS.has_match(text) and has_credential(text)


def _has_high_entropy(value: str, min_bits: float) -> bool:
    """Return True if `value` has a digit, and a Shannon entropy of at least `min_bits` per character.

    An identifier has no digits, or few distinct letters.
    """
    if len(set(value)) < 2**min_bits:
        return False
    return compute_entropy(value) >= min_bits and any(map(str.isdigit, value))


def is_migration(text: str) -> bool:
    return bool(_MIGRATION.search(text))


def has_diff_or_migration(text: str) -> bool:
    """Return True if `text` has a diff or a database migration, which someone may apply verbatim."""
    return bool(_DIFF.search(text)) or is_migration(text)


def is_generated_file(path: str) -> bool:
    """Return True if `path` names a lock file or a build artifact."""
    return bool(_GENERATED.search(path[:MAX_SCAN_LENGTH]))


def find_trace_lines(lines: list[str], indexes: Iterable[int] | None = None) -> set[int]:
    """Return the indexes of the stack trace lines in `lines`. If `indexes` is given, look for frames only there."""
    if indexes is None:
        indexes = range(len(lines))
    trace_indexes: set[int] = set()
    for index in indexes:
        line = lines[index]
        if not _STACK_FRAME.match(line[:MAX_SCAN_LENGTH]):
            continue
        trace_indexes.add(index)
        # Python prints a frame's source line below it, and Go prints the function above it.
        if 'File "' in line[:20] and index + 1 < len(lines) and lines[index + 1].startswith("    "):
            trace_indexes.add(index + 1)
        elif index and line.startswith("\t") and ".go:" in line:
            trace_indexes.add(index - 1)
    return trace_indexes


def find_secret_lines(lines: list[str], indexes: Iterable[int]) -> set[int]:
    """Return those of the ascending `indexes` whose line has a secret, and every line of a PEM block."""
    secret_indexes = set()
    pem_start = None
    for index in indexes:
        line = lines[index]
        if has_secret(line) and (has_named_secret(line[:MAX_SCAN_LENGTH]) or not _is_in_encoded_block(lines, index)):
            secret_indexes.add(index)
        if "-----" not in line:
            continue
        for boundary in _PEM.findall(line):
            secret_indexes.add(index)
            if pem_start is not None:
                secret_indexes.update(range(pem_start, index))
            pem_start = index if boundary == "BEGIN" else None
    return secret_indexes


def _is_in_encoded_block(lines: list[str], index: int) -> bool:
    """Return True if the line at `index` looks like wrapped base64: long, unspaced and as long as a neighbour."""
    line = lines[index]
    neighbours = lines[max(0, index - 1) : index] + lines[index + 1 : index + 2]
    return " " not in line and len(line) >= 60 and len(line) in map(len, neighbours)


class ProtectedLines(Prefilter):
    """The protected lines of one text, by line index. The rules and `find_violation` share these searches."""

    @cached_property
    def failures(self) -> dict[int, str]:
        return self._search_lines(self._failure_candidates, find_failure)

    @cached_property
    def failures_in_code(self) -> dict[int, str]:
        return self._search_lines(self._failure_candidates, find_failure_in_code)

    @cached_property
    def secrets(self) -> set[int]:
        return find_secret_lines(self.lines, sorted(self._secret_candidates))

    @cached_property
    def traces(self) -> set[int]:
        return find_trace_lines(self.lines, self.find_keyword_lines(FRAME_KEYWORDS))

    @cached_property
    def totals(self) -> list[int]:
        return [index for index in self.find_keyword_lines(TOTALS_KEYWORDS) if has_totals(self.lines[index])]

    @cached_property
    def truncations(self) -> dict[int, str]:
        return self._search_lines(self.find_keyword_lines(TRUNCATION_KEYWORDS), find_truncation_notice)

    @cached_property
    def candidate_indexes(self) -> set[int]:
        """The only lines of which any substring can be a failure, a secret or a truncation notice."""
        return self._secret_candidates.union(self._failure_candidates, self.truncations)

    @cached_property
    def is_migration(self) -> bool:
        return any(is_migration(self.lines[index]) for index in self.find_keyword_lines(MIGRATION_KEYWORDS))

    @cached_property
    def _failure_candidates(self) -> list[int]:
        return self.find_keyword_lines(FAILURE_KEYWORDS)

    @cached_property
    def _secret_candidates(self) -> set[int]:
        return {*self.find_keyword_lines(SECRET_KEYWORDS), *self.find_run_lines(*BARE_KEY_RUN)}

    def _search_lines(self, indexes: list[int], search: Callable[[str], str]) -> dict[int, str]:
        """Return the non-empty results of `search` for the lines at `indexes`."""
        matches = {}
        for index in indexes:
            match = search(self.lines[index])
            if match:
                matches[index] = match
        return matches


_protected_lines_cache: WeakValueDictionary[str, ProtectedLines] = WeakValueDictionary()


def get_protected_lines(text: str) -> ProtectedLines:
    """Return the ProtectedLines of `text`: the same instance for as long as any caller references it."""
    return _protected_lines_cache.setdefault(text, ProtectedLines(text))


class Hunk(NamedTuple):
    file: str
    start: int
    """The line index of the hunk header."""
    end: int


def find_hunks(lines: list[str]) -> Iterator[Hunk]:
    """Yield the hunks of the unified diffs in `lines`. After a truncation notice, a hunk's file is unknown ("")."""
    file = ""
    index = 0
    while index < len(lines):
        line = lines[index]
        next_index = index + 1
        if line.startswith("diff ") or find_truncation_notice(line):
            file = ""
        elif line.startswith(("--- ", "+++ ")) and "/dev/null" not in line:
            file = line[4:].partition("\t")[0].strip()
        elif header := HUNK_HEADER.match(line):
            next_index = _find_hunk_end(lines, next_index, int(header[1] or 1), int(header[2] or 1))
            yield Hunk(file, index, next_index)
        index = next_index


def _find_hunk_end(lines: list[str], index: int, old_count: int, new_count: int) -> int:
    """Return where the hunk body at `index` ends: after the line counts of its header, or at a truncation notice."""
    while index < len(lines) and (old_count > 0 or new_count > 0):
        sign = lines[index][:1]
        if sign not in " +-\\" or find_truncation_notice(lines[index]):
            break
        if sign in " -":
            old_count -= 1
        if sign in " +":
            new_count -= 1
        index += 1
    return index


def extract_key_tokens(text: str) -> list[str]:
    """Return the distinct paths, URLs and error codes of `text` in order. A reader cannot infer these."""
    tokens = (token.rstrip(".,;:") for token in _KEY_TOKEN.findall(text))
    return [token for token in dict.fromkeys(tokens) if not _NOT_A_PATH.fullmatch(token)]


def find_missing_key_tokens(original: str, rewrite: str) -> list[str]:
    """Return the key tokens of `original` that are not in `rewrite`, a summary of the whole text."""
    kept_tokens = set(extract_key_tokens(rewrite))
    return [token for token in extract_key_tokens(original) if token not in kept_tokens]


def find_violation(original: str, rewrite: str, *, is_source_code: bool = False) -> str:
    """Return why the lossy `rewrite` may not replace `original`, or "" if it may.

    With `is_source_code`, as for search results, lines that look like stack traces or totals are not protected.
    """
    if MARKER_PREFIX not in rewrite:
        return "a gap is not marked"
    rewrite_lines = {line.strip() for line in split_lines(rewrite)}
    search_count = 0
    for kind, text in dict.fromkeys(_iter_required_texts(get_protected_lines(original), is_source_code)):
        if text in rewrite_lines:
            continue
        search_count += 1
        if search_count > _MAX_SUBSTRING_SEARCHES or text not in rewrite:
            return f"{kind} is lost: {text[:200]}"
    return ""


def _iter_required_texts(protected: ProtectedLines, is_source_code: bool) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of everything that a rewrite must contain."""
    lines = protected.lines
    failures = protected.failures_in_code if is_source_code else protected.failures
    for notice in protected.truncations.values():
        yield "a notice of truncation", notice

    for index, failure in failures.items():
        yield "an error line", failure
        if not is_source_code:
            location = lines[index][: lines[index].find(failure)]
            for token in extract_key_tokens(location):
                # A rewrite may name a directory only once, so only the base name is required.
                yield "a path, URL or code", token.rpartition("/")[2]

    diff_indexes = protected.find_keyword_lines(_DIFF_KEYWORDS)
    for index in diff_indexes:
        if index not in failures and lines[index].startswith("diff --git "):
            yield "a changed file", lines[index].rpartition(" b/")[2].strip()
    if diff_indexes:
        yield from _iter_required_hunk_lines(lines)

    for index in protected.secrets:
        yield "a key", lines[index][:MAX_SCAN_LENGTH].strip().rpartition(":")[2]

    if not is_source_code:
        for index in protected.traces:
            yield "a trace", lines[index].strip()
        # A run of several test suites prints totals for each, and the last line is the overall result.
        if protected.totals:
            yield "a total", lines[protected.totals[-1]].strip(" =\r\t")


def _iter_required_hunk_lines(lines: list[str]) -> Iterator[tuple[str, str]]:
    for hunk in find_hunks(lines):
        if is_generated_file(hunk.file):
            continue
        yield "a hunk header", lines[hunk.start].strip()
        for line in lines[hunk.start : hunk.end]:
            if line[:1] in "+-":
                yield "a changed line", line.strip()
