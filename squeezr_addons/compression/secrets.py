"""Detection and masking of credentials in text, so that none is written to a file of ours.

Every pattern starts with a literal, which `re` finds much faster than an alternation. Every repetition is bounded or
consumes what it scans, so the cost is linear in the length of the text. Group 1 of a pattern is the secret.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from squeezr_addons.rawjson import Json

MASK = "[squeezr: credential masked]"
MASK_NOTICE = "credentials in it are masked, and were never stored"

_MIN_ENTROPY_BITS = 3.0
_MIN_PASSWORD_ENTROPY_BITS = 2.5
_MAX_EXAMINED_LENGTH = 200
_MAX_PRIVATE_KEY_LENGTH = 20_000

# The prefixes that issuers give their tokens. Each ends with a separator, and random characters follow it.
_PREFIXES_BY_ISSUER = {
    "model APIs": "sk- pplx- xai- gsk_ hf_ api_org_ r8_ bedrock-api-key-",
    "GitHub": "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_",
    "GitLab": "glpat- gldt- glrt- glptt- glcbt- gloas- glsoat- glagent-",
    "package registries": "npm_ pypi- rubygems_ dckr_pat_ CLOJARS_",
    "Slack": "xoxa- xoxb- xoxe- xoxo- xoxp- xoxr- xoxs- xapp-",
    "payments": "sk_live_ sk_test_ sk_prod_ rk_live_ rk_test_ rk_prod_ whsec_ sq0atp- shpat_ shpca_ shppa_ shpss_",
    "Google": "ya29. GOCSPX-",
    "hosting": "dop_v1_ doo_v1_ dor_v1_ HRKU- fo1_ fm2_ pul- atlasv1. sha256~ pscale_pw_ pscale_tkn_ sbp_",
    "secret managers": "hvs. hvb. dp.pt. dp.st. ops_ AGE-SECRET-KEY-",
    "monitoring": "glc_ glsa_ sntrys_ sntryu_ NRAK- dt0c01. squ_ sqp_ sgp_",
    "other services": "SG. xkeysib- lin_api_ ntn_ PMAK-",
}
_PREFIXES = " ".join(_PREFIXES_BY_ISSUER.values()).split()
_MAX_AMBIGUOUS_PREFIX_LENGTH = 3
"""A prefix of this length also ends ordinary words, as in `task-`, so it counts only at the start of a word."""


def _compile_prefix_pattern(separator: str) -> re.Pattern[str]:
    """Return the pattern of the tokens whose prefix ends with `separator`."""
    lookbehinds = []
    for prefix in _PREFIXES:
        if not prefix.endswith(separator):
            continue
        literal = re.escape(prefix)
        if len(prefix) > _MAX_AMBIGUOUS_PREFIX_LENGTH:
            lookbehinds.append(f"(?<={literal})")
        else:  # an escaped newline or a terminal colour code also precedes the start of a word
            lookbehinds.append(rf"(?<={literal})(?:(?<![a-zA-Z]{literal})|(?<=\\[nrt]{literal})|(?<=\dm{literal}))")
    body = r"[\w+/-]{16,}+(?:\.[\w+/-]{8,}+)*+"
    return re.compile(rf"{re.escape(separator)}(?<=[^\W_].)(?=[\w+/-]{{16}})(?:{'|'.join(lookbehinds)})({body})", re.A)


_PREFIX_PATTERNS = tuple(map(_compile_prefix_pattern, "_-.~"))
# Formats whose match is a credential without a test for randomness.
_FORMAT_PATTERNS = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        # AWS access key, Google API key, Atlassian, Artifactory, Bedrock
        r"A(?:[KS]IA(?=[A-Z0-9]{16}\b)(?!.{9}EXAMPLE)|Iza(?=[\w-]{35}(?![\w-]))|TATT3(?=[\w-]{100})"
        r"|(?:KCp|BSK)(?<!\w....)(?=[\w+/]{69}))([\w+/-]{16,}+)",
        r"Q~(?<=\dQ~)([\w~.-]{31,}+)",  # Microsoft Entra client secret
        r"dapi([a-f0-9]{32})",  # Databricks
        r":A(?<=\d{8}:A)([\w-]{34})(?![\w-])",  # Telegram bot
        r"eyJ((?:(?!eyJ)[\w-]){10,500}+\.eyJ[\w-]++\.?[\w-]*+)",  # JSON Web Token
        r"\.com/(?:(?<=hooks\.slack\.com/)[a-z]{8,9}|api/webhooks|webhookb2)/([\w/@-]{40,}+)",
        rf"PRIVATE KEY(?: BLOCK)?-----(?=(?s:.{{0,200}}?)[A-Za-z0-9+/]{{40}})"
        rf"((?:[^-]|-(?!----)){{1,{_MAX_PRIVATE_KEY_LENGTH}}}+)",
    )
)
# A quote may be escaped, as in JSON.
_QUOTE = r"""(?:\\{0,3}["'`])?"""
# Between two arguments of a command: spaces and line continuations (also JSON-escaped), or the comma of an argv array.
_ARGUMENT_SEPARATOR = r"""(?:(?:[ \t]|\\\r?\n|\\{3,8}+n){1,60}+|\\{0,3}["'],\s{0,30}+)"""
_CURL_ARGUMENT = rf"(?:(?!(?:curl)?{_ARGUMENT_SEPARATOR})\S){{0,200}}+"
# A password in a URL, or in curl's user option.
_LOGIN_PATTERNS = (
    re.compile(r"://[^\s/:@\"']{0,100}+:([^\s/@\"']{3,200}+)@"),
    re.compile(
        rf"curl{_ARGUMENT_SEPARATOR}(?:{_CURL_ARGUMENT}{_ARGUMENT_SEPARATOR}){{0,12}}?"
        rf"{_QUOTE}(?:-u|--user)(?:=|{_ARGUMENT_SEPARATOR}){_QUOTE}[\w.@-]{{1,100}}+:([^\s\"']{{3,200}}+)"
    ),
)

# These patterns match lowercase text.
_OPERATOR = rf"{_QUOTE}\]?[ \t]{{0,30}}+(?:=>|:=|[:=>|])[ \t]{{0,30}}+{_QUOTE}"
_NAME_SUFFIX = r"s?(?:[-_]?(?:data|base|value|string))?"
_OPTION_PREFIX = r"--(?:[a-z]{1,20}+-){0,4}"
_TOKEN_VALUE = r"([\w+/%~.-]{16,}+={0,2})(?![(\[])"
_NAMED_TOKEN_PATTERNS = tuple(
    re.compile(f"{name}{_TOKEN_VALUE}".encode())
    for name in (
        # A bare or public key is usually an identifier, such as a cache key.
        r"key(?:(?<=[a-z_-]key)|(?<=api key)|(?<=[?&]key))(?<!publickey)(?<!public.key)(?<!cachekey)(?<!cache.key)"
        rf"(?:{_NAME_SUFFIX}{_OPERATOR}| {_QUOTE})",
        rf"secret{_NAME_SUFFIX}(?:{_OPERATOR}| {_QUOTE})",
        rf"token{_NAME_SUFFIX}(?:{_OPERATOR}|[ \t]{{1,30}}+{_QUOTE})",
        rf"credential{_NAME_SUFFIX}{_OPERATOR}",
        rf"auth(?:orization)?{_OPERATOR}(?:basic )?",
        r"bearer ",
        rf"{_OPTION_PREFIX}(?:(?:api-?|access-|secret-)key|secret|token){_ARGUMENT_SEPARATOR}{_QUOTE}",
        r"sig(?:(?<=[?&]sig)|(?<=amz-sig)nature)=",
        rf"cookie{_OPERATOR}[\w.-]{{1,50}}+=",
    )
)
_PASSWORD_VALUE = r"""([^\s"'`\\,;]{8,}+)"""
_NAMED_PASSWORD_PATTERNS = (
    re.compile(rf"pass(?:(?:word|wd|phrase)(?:{_OPERATOR}| )|(?<=_pass){_OPERATOR}){_PASSWORD_VALUE}".encode()),
    re.compile(rf"{_OPTION_PREFIX}pass(?:word|wd|phrase){_ARGUMENT_SEPARATOR}{_QUOTE}{_PASSWORD_VALUE}".encode()),
    re.compile(rf"pwd(?<=[_;]pwd){_OPERATOR}(?!/){_PASSWORD_VALUE}".encode()),
)

# A terminal colour code, also as JSON escapes it.
_COLOR_CODE = re.compile(r"((?:\x1b|\\u001[bB])\[[\d;]{0,40}+[mK])")

# A name in source code, such as `config.OAuth2ClientSecret`.
_IDENTIFIER = re.compile(r"(?:[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])|[._/-]|(?<![^._/-])[a-z](?=\d)|\d{1,4}(?!\d))++")
_PATH = re.compile(r"[~.]{0,2}/[a-z]{3,}/")
_WORD = re.compile(r"[A-Za-z][a-z]{3,}|[A-Z]{4,}")
# A variable, a template field, a masked value, a member access, a call, or a word that documentation uses.
_PLACEHOLDER = re.compile(
    r"^[$%{<*\[(#&=]|^[\w.]+[(\[<]|^[a-z_]\w*(?:(?:\.|->|::)[a-z_]\w*)+\W*$|\$\{|\.\.\.|xxx"
    r"|pass|pwd|secret|token|example|change|test|dummy|your",
    re.IGNORECASE,
)


def has_credential(text: str) -> bool:
    return next(_iter_credential_spans(text), None) is not None


def mask_credentials(text: str) -> str:
    """Return `text` with each detected credential replaced by `MASK`."""
    parts = []
    position = 0
    for start, end in sorted(_iter_credential_spans(text)):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def mask_json_strings(value: Json) -> Json:
    """Return a copy of `value` with the credentials in its strings masked, at any depth."""
    if isinstance(value, dict):
        return {key: mask_json_strings(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(mask_json_strings, value))
    return mask_credentials(value) if isinstance(value, str) else value


def compute_entropy(value: str) -> float:
    """Return the Shannon entropy of `value`, in bits per character."""
    probabilities = [count / len(value) for count in Counter(value).values()]
    return -sum(probability * math.log2(probability) for probability in probabilities)


def _iter_credential_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each credential in `text`, which may have colour codes in it or after its name."""
    if "\x1b" not in text and "\\u001" not in text:
        yield from _iter_plain_spans(text)
        return
    parts = _COLOR_CODE.split(text)
    plain_ends = list(accumulate(map(len, parts[::2])))
    code_lengths = [0, *accumulate(map(len, parts[1::2]))]
    for start, end in _iter_plain_spans("".join(parts[::2])):
        yield start + code_lengths[bisect_right(plain_ends, start)], end + code_lengths[bisect_left(plain_ends, end)]
    yield from _iter_plain_spans(text)  # a colour code may be all that separates a token from the preceding word


def _iter_plain_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _FORMAT_PATTERNS:
        for match in pattern.finditer(text):
            yield match.span(1)
    for pattern in _PREFIX_PATTERNS:
        for match in pattern.finditer(text):
            if _is_random_value(match[1]):
                yield match.span(1)
    for pattern in _LOGIN_PATTERNS:
        for match in pattern.finditer(text):
            if not _PLACEHOLDER.search(match[1]) or _is_random_value(match[1]):
                yield match.span(1)
    # One byte per character, so that offsets stay valid. An escaped tab separates a name from its value too.
    lowercase = text.encode("ascii", "replace").replace(b"\\t", b"  ").lower()
    for named_patterns, is_secret in (
        (_NAMED_TOKEN_PATTERNS, _is_random_value),
        (_NAMED_PASSWORD_PATTERNS, _is_password),
    ):
        for named_pattern in named_patterns:
            for named_match in named_pattern.finditer(lowercase):
                start, end = named_match.span(1)
                if is_secret(text[start:end]):
                    yield start, end


def _is_random_value(value: str) -> bool:
    """Return True if `value` has high entropy, and is not made of words."""
    value = value[:_MAX_EXAMINED_LENGTH]
    if _PATH.match(value) or compute_entropy(value) < _MIN_ENTROPY_BITS:
        return False
    word_length = sum(map(len, _WORD.findall(value)))
    letter_count = sum(map(str.isalpha, value))
    if _IDENTIFIER.fullmatch(value):
        return word_length < 0.6 * letter_count and not re.search(r"[._/]", value)
    return word_length < 0.9 * letter_count or word_length < 0.6 * len(value)


def _is_password(value: str) -> bool:
    """Return True if `value`, which follows a name such as `password`, is a literal and not code or a placeholder."""
    value = value[:_MAX_EXAMINED_LENGTH]
    if re.fullmatch(r"[A-Za-z0-9+/=]{16,}", value) and _is_random_value(value):
        return True
    has_digit_or_symbol = re.search(r"[\d!@#$%^]", value) is not None
    if not has_digit_or_symbol or _PLACEHOLDER.search(value):
        return False
    return compute_entropy(value) >= _MIN_PASSWORD_ENTROPY_BITS
