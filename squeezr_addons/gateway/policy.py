"""The rules that block a tool call or require approval for it. They guard against accidents; they are no sandbox.

A call's arguments are parsed into shell commands, SQL statements and hosts, and each rule is matched against those.
No host name is resolved and no host is contacted.
"""

import ipaddress
import re
import shlex
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from squeezr_addons.compression.shell import get_program_name, parse_pipelines
from squeezr_addons.compression.tool_calls import split_identifier
from squeezr_addons.config.loader import ConfigError
from squeezr_addons.config.schema import GatewaySettings
from squeezr_addons.rawjson import Json

# Always blocked, so that a model cannot approve its own call through a shell tool.
_SELF_APPROVAL_COMMAND = "squeezr approve"

# The words in tool names and argument keys that indicate what an argument contains.
_COMMAND_KEYS = frozenset({"command", "commands", "cmd", "cmdline", "script", "shell", "bash", "argv", "program"})
_ARGUMENT_KEYS = ("args", "arguments", "argv")
_SQL_KEYS = frozenset({"sql", "statement", "statements", "ddl", "query", "queries"})
_HOST_KEYS = frozenset(
    {"url", "urls", "uri", "host", "hosts", "hostname", "address", "ip", "endpoint", "target", "server"}
)
_FREE_TEXT_KEYS = frozenset(
    {"content", "contents", "text", "body", "message", "description", "title", "comment", "string", "reason"}
    | {"old", "new", "replacement", "pattern", "markdown"}
)
_INPUT_KEYS = frozenset({"input", "code", "text", "chars", "keys", "stdin", "line"})
_EXECUTION_TOOL_WORDS = frozenset(
    {"exec", "execute", "run", "shell", "bash", "terminal", "command", "process", "sql", "ssh"}
)
_SEARCH_TOOL_WORDS = frozenset({"search", "find", "grep", "docs"})

# Shell commands.
_TEXT_ARGUMENT_PROGRAMS = frozenset({"echo", "printf", "grep", "rg", "man", "which", "git", "gh", "cat", "ls", "sed"})
"""Programs whose arguments are only text, even if they look like a command or an address."""
_LAUNCHER_PATTERN = re.compile(
    r"sudo|doas|env|command|builtin|exec|nice|ionice|nohup|setsid|timeout|time|stdbuf|xargs|find|parallel|watch"
    r"|ssh|docker|podman|kubectl|busybox|chroot|wsl|cmd|npx|uvx?|poetry|eval|pnpm|npm|yarn|bundle|conda"
)
_FIND_TEST_PATTERN = re.compile(r"-i?(?:name|path|regex)")
_OPTION_ALIASES = {
    "rm": {"-R": "-r", "--recursive": "-r", "--force": "-f"},
    "git": {"--force": "-f", "--force-with-lease": "-f", "--mirror": "-f"},
    "chmod": {"--recursive": "-R"},
    "chown": {"--recursive": "-R"},
}
_MKFS_ALIAS_PATTERN = re.compile(r"mk(?:e2|dos|nt|exfat|reiser|udf)fs|newfs(?:_\w+)?")
_DRIVE_PATTERN = re.compile(r"[A-Za-z]:[\\/]?")
_MAX_LAUNCHER_WORDS = 32

# SQL.
_SQL_CLIENTS = frozenset(
    {"psql", "pgcli", "mysql", "mariadb", "sqlite3", "duckdb", "sqlcmd", "sqlplus", "clickhouse-client", "cqlsh", "bq"}
)
_SQL_OPTION_PREFIX_PATTERN = re.compile(r"\A(?:--\w+=|-[ce](?=\w))")
_SQL_TOKEN_PATTERN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*(?!!).*?(?:\*/|\Z))|(?P<quoted>'[^']*+'|"[^"]*+"|`[^`]*+`)|\w+|[;(.,]""", re.DOTALL
)
_SQL_VERB_PATTERN = re.compile(
    r"SELECT|INSERT|UPDATE|DELETE|MERGE|CREATE|ALTER|DROP|TRUNCATE|WITH|BEGIN|START|COMMIT|DO|IF|USE|SET|DECLARE"
    r"|GRANT|REVOKE|EXPLAIN|VACUUM|PRAGMA|CALL|EXEC|EXECUTE|COPY|REPLACE|RENAME|ATTACH|SHUTDOWN|LOCK"
)
_DROP_OBJECT_PATTERN = re.compile(
    r"TABLES?|DATABASE|SCHEMA|VIEW|INDEX|COLUMN|CONSTRAINT|FUNCTION|PROCEDURE|PROC|ROUTINE|TRIGGER|SEQUENCE|TYPE|ROLE"
    r"|USER|GROUP|OWNED|EXTENSION|MATERIALIZED|TEMPORARY|TEMP|FOREIGN|EXTERNAL|POLICY|RULE|DOMAIN|EVENT|PARTITION"
    r"|TABLESPACE|KEYSPACE|SERVER|PUBLICATION|SUBSCRIPTION|AGGREGATE|STAGE|WAREHOUSE|CATALOG|DICTIONARY|SYNONYM|LOGIN"
)
_WORDS_AFTER_TRUNCATE_TARGET = frozenset({".", ",", "CASCADE", "RESTRICT", "RESTART", "CONTINUE", "ON", "PARTITION"})
# The verbs that can occur inside a block or another statement. Any other word there is an identifier.
_NESTED_SQL_VERBS = frozenset({"DROP", "TRUNCATE", "DELETE", "ALTER", "UPDATE", "INSERT", "GRANT", "REVOKE"})

# Network addresses.
_NETWORK_CLIENTS = frozenset(
    {"curl", "wget", "http", "https", "xh", "nc", "ncat", "netcat", "telnet", "ssh", "scp", "ping"}
)
_URL_PATTERN = re.compile(r"(?<![a-z0-9+.-])[a-z][a-z0-9+.-]{0,20}://[^\s'\"<>]+", re.IGNORECASE)
_WEB_SCHEMES = ("", "http", "https", "ws", "wss", "ftp")
_OCTET_PREFIX_PATTERN = re.compile(r"(?:\d{1,3}\.){1,3}\*?")
_HOST_NAME_PATTERN = re.compile(r"(?:\*?\.)?((?:[\w-]+\.)*[\w-]*[a-z][\w-]*)\.?")


class RuleMatch(NamedTuple):
    is_blocked: bool
    """False means that the call needs approval."""
    rule: str


class CallPolicy:
    def __init__(self, config: GatewaySettings) -> None:
        self._block_rules = [CommandRule(text) for text in (*config.blocked_commands, _SELF_APPROVAL_COMMAND)]
        self._approval_rules = [CommandRule(text) for text in config.approval_commands]
        self._network_rules = [NetworkRule(text) for text in config.blocked_network]

    def check_call(self, tool_name: str, arguments: Mapping[str, Json]) -> RuleMatch | None:
        """Return the first rule that the call matches, or None. Blocking rules take precedence."""
        targets = _extract_targets(split_identifier(tool_name), arguments)
        if not (targets.hosts or targets.commands or targets.statements):
            return None
        for network_rule in self._network_rules:
            if any(map(network_rule.matches_host, targets.hosts)):
                return RuleMatch(is_blocked=True, rule=network_rule.text)
        for is_blocked, rules in ((True, self._block_rules), (False, self._approval_rules)):
            for rule in rules:
                if any(map(rule.matches_command, targets.commands)):
                    return RuleMatch(is_blocked, rule.text)
                if any(_matches_sql_rule(rule.text, statement) for statement in targets.statements):
                    return RuleMatch(is_blocked, rule.text)
        return None


@dataclass(slots=True)
class _CallTargets:
    """What a call would execute or connect to. A command or an SQL statement is a list of words."""

    commands: list[list[str]] = field(default_factory=list)
    statements: list[list[str]] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)


def _extract_targets(tool_words: set[str], arguments: Mapping[str, Json]) -> _CallTargets:
    targets = _CallTargets()
    is_execution_tool = bool(tool_words & _EXECUTION_TOOL_WORDS)
    is_search_tool = bool(tool_words & _SEARCH_TOOL_WORDS)
    for key_words, text in _iter_argument_strings(set(), arguments):
        is_command = bool(key_words & _COMMAND_KEYS or (is_execution_tool and key_words & _INPUT_KEYS))
        if is_command:
            _add_command_targets(targets, text)
        is_sql = "sql" in key_words | tool_words or (bool(key_words & _SQL_KEYS) and not is_search_tool)
        if is_command or is_sql:
            targets.statements += _parse_sql_statements(text)
        # Under any other key, an address must be the whole value, since a document may start with a URL.
        is_host_key = bool(key_words & _HOST_KEYS)
        if is_host_key or not (key_words & _FREE_TEXT_KEYS or len(text.split(maxsplit=1)) > 1):
            targets.hosts += _extract_hosts(text, allow_bare_host=is_host_key)
    return targets


def _add_command_targets(targets: _CallTargets, script: str) -> None:
    """Add to `targets` the commands, SQL statements and hosts in the shell `script`."""
    stages = _parse_stages(script)
    for words, next_words in pairwise([*stages, []]):
        for nested_script in _extract_nested_scripts(words, next_words):
            stages += _parse_stages(nested_script)
    commands = [command for words in stages for command in _iter_launched_commands(words)]
    targets.commands += commands

    programs = {get_program_name(command[0]) for command in commands}
    if programs & _SQL_CLIENTS:
        # The statement can be an argument, piped input, or a here-document.
        candidates = [word for words in stages for word in words] + script.split("\n")[1:]
        for candidate in candidates:
            targets.statements += _parse_sql_statements(_SQL_OPTION_PREFIX_PATTERN.sub("", candidate))

    network_clients = programs & _NETWORK_CLIENTS
    for words in stages:
        if not words or get_program_name(words[0]) in _TEXT_ARGUMENT_PROGRAMS:
            continue
        has_network_client = any(get_program_name(word) in network_clients for word in words)
        for word in words:
            targets.hosts += _extract_hosts(word, allow_bare_host=has_network_client, search_anywhere=True)


def _iter_argument_strings(key_words: set[str], value: Json) -> Iterator[tuple[set[str], str]]:
    """Yield each string in `value` with the words of its key. A command that is given in parts is also joined."""
    if isinstance(value, str):
        yield key_words, value
    elif isinstance(value, list):
        is_single_command = bool(key_words & (_COMMAND_KEYS - {"commands"}))
        if is_single_command and all(isinstance(word, str) for word in value):
            yield key_words, shlex.join(value)
        for item in value:
            yield from _iter_argument_strings(key_words, item)
    elif isinstance(value, dict):
        command_arguments = _join_command_arguments(value)
        for key, item in value.items():
            item_key_words = split_identifier(key)
            if command_arguments and item_key_words & _COMMAND_KEYS and isinstance(item, str):
                yield item_key_words, f"{item} {command_arguments}"
            else:
                yield from _iter_argument_strings(item_key_words, item)
        if command_arguments:
            yield {"command"}, command_arguments


def _join_command_arguments(json_object: dict[str, Json]) -> str:
    """Return the command-line arguments that `json_object` has under one of `_ARGUMENT_KEYS`, as shell text."""
    for key in _ARGUMENT_KEYS:
        value = json_object.get(key)
        if isinstance(value, str):
            return value
        if isinstance(value, list):
            return shlex.join(map(str, value))
    return ""


class CommandRule:
    """A rule such as `rm -rf`, which matches a command however its options are ordered, combined or spelled."""

    def __init__(self, text: str) -> None:
        self.text = text
        program, *arguments = text.split()
        self._program = get_program_name(program)
        self._options, self._operands = _parse_arguments(self._program, arguments)

    def matches_command(self, words: list[str]) -> bool:
        program = get_program_name(words[0])
        # `mkfs` also matches `mkfs.ext4` and equivalent programs such as `mke2fs`.
        base_program = "mkfs" if _MKFS_ALIAS_PATTERN.fullmatch(program) else program.split(".")[0]
        if self._program not in (program, base_program):
            return False
        options, operands = _parse_arguments(self._program, words[1:])
        if self._program == "format":
            # Many projects have a script of this name. The Windows command takes a drive.
            return any(map(_DRIVE_PATTERN.fullmatch, operands))
        # The rule's operands must be a subsequence of the command's: `in` consumes the iterator.
        remaining_operands = iter(operands)
        return self._options <= options and all(operand in remaining_operands for operand in self._operands)


def _parse_stages(script: str) -> list[list[str]]:
    """Return the words of each pipeline stage in `script`."""
    return [stage.words for pipeline in parse_pipelines(script) for stage in pipeline]


def _iter_launched_commands(words: list[str]) -> Iterator[list[str]]:
    """Yield the command `words` and, after a launcher such as `sudo`, each suffix that could be another command."""
    if not words:
        return
    yield words
    if _LAUNCHER_PATTERN.fullmatch(get_program_name(words[0])):
        for index in range(1, min(len(words), _MAX_LAUNCHER_WORDS)):
            if not _FIND_TEST_PATTERN.fullmatch(words[index - 1]):
                yield words[index:]
            if get_program_name(words[index]) in _TEXT_ARGUMENT_PROGRAMS and not words[index - 1].startswith("-"):
                return


def _extract_nested_scripts(words: list[str], next_words: list[str]) -> list[str]:
    """Return the text in `words` that runs as a script, as in `echo ... | sh` or `git submodule foreach ...`."""
    is_print_command = words[:1] in (["echo"], ["printf"])
    if is_print_command and next_words and get_program_name(next_words[-1]) in ("sh", "bash", "zsh"):
        return [" ".join(words[1:])]
    if words[:3] == ["git", "submodule", "foreach"]:
        return [" ".join(dropwhile(lambda word: word.startswith("-"), words[3:]))]
    return []


def _parse_arguments(program: str, arguments: list[str]) -> tuple[set[str], list[str]]:
    """Return the normalized options and the operands in the `arguments` of `program`."""
    options: set[str] = set()
    operands: list[str] = []
    for index, word in enumerate(arguments):
        if word == "--":
            operands += arguments[index + 1 :]
            break
        if word.startswith("--"):
            options.add(word.partition("=")[0])
        elif word.startswith("-"):
            options.update(f"-{letter}" for letter in word[1:])
        else:
            if program == "git" and word.startswith("+") and "push" in operands[:8]:
                options.add("--force")
            operands.append(word.lower())
    aliases = _OPTION_ALIASES.get(program, {})
    return {aliases.get(option, option) for option in options}, operands


def _parse_sql_statements(text: str) -> list[list[str]]:
    """Return the uppercase words of each statement in `text` that starts with an SQL verb.

    Comments are removed, and strings and quoted identifiers become "?".
    """
    statements: list[list[str]] = [[]]
    for token in _SQL_TOKEN_PATTERN.finditer(text):
        if token[0] == ";":
            statements.append([])
        elif token.lastgroup == "quoted":
            statements[-1].append("?")
        elif token.lastgroup != "comment":
            statements[-1].append(token[0].upper())
    return [words for words in statements if words and _SQL_VERB_PATTERN.fullmatch(words[0])]


def _matches_sql_rule(rule: str, words: list[str]) -> bool:
    """Return True if the SQL statement `words` performs `rule`, such as "DROP TABLE"."""
    rule_words = rule.upper().split()
    verb = rule_words[0]
    start_indexes = range(len(words)) if verb in _NESTED_SQL_VERBS else range(1)
    return any(
        words[index] == verb and words[index : index + len(rule_words)] == rule_words and _is_sql_verb(words, index)
        for index in start_indexes
    )


def _is_sql_verb(words: list[str], index: int) -> bool:
    """Return False if `words[index]` is a function, a column, a privilege, part of `ON DELETE`, or plain English."""
    next_word = words[index + 1] if index + 1 < len(words) else ""
    if index > 0:
        if next_word == "(" or words[index - 1] in (".", "ON", "FOR", "AS") or words[0] in ("GRANT", "REVOKE"):
            return False
    elif words[0] == "TRUNCATE" and len(words) > 2:
        return next_word in ("TABLE", "ONLY") or words[2] in _WORDS_AFTER_TRUNCATE_TARGET
    return words[index] != "DROP" or words[0] == "ALTER" or bool(_DROP_OBJECT_PATTERN.fullmatch(next_word))


class NetworkRule:
    """An IP address, a network, leading octets such as `169.254.`, or a host name with its subdomains."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._host_name = ""
        self._network: ipaddress.IPv4Network | ipaddress.IPv6Network | None = None
        normalized = text.strip().lower()
        host_name_match = _HOST_NAME_PATTERN.fullmatch(normalized)
        if host_name_match:
            self._host_name = host_name_match[1]
            return
        if _OCTET_PREFIX_PATTERN.fullmatch(normalized):
            octets = normalized.split(".")[:-1]
            network_address = ".".join([*octets, "0", "0", "0"][:4])
            normalized = f"{network_address}/{8 * len(octets)}"
        try:
            self._network = ipaddress.ip_network(normalized, strict=False)
        except ValueError:
            raise ConfigError(f"blocked_network has {text!r}; expected an address, a network or a host name") from None

    def matches_host(self, host: str) -> bool:
        if self._network is None:
            return host == self._host_name or host.endswith(f".{self._host_name}")
        address = _parse_ip_address(host)
        return address is not None and address in self._network


def _extract_hosts(text: str, *, allow_bare_host: bool, search_anywhere: bool = False) -> list[str]:
    """Return the normalized hosts of the URLs in `text`.

    With `allow_bare_host`, a host needs no scheme. With `search_anywhere`, a URL need not start the text.
    """
    text = text.strip()
    urls = []
    if search_anywhere:
        urls = _URL_PATTERN.findall(text)
    elif _URL_PATTERN.match(text):
        urls = [text]
    # A short number is a port or a count, although it would parse as an address.
    is_short_number = text.isdecimal() and len(text) < 8
    if allow_bare_host and not urls and not is_short_number:
        is_bare_ipv6 = text.count(":") > 1 and "[" not in text and "/" not in text
        urls = [f"//[{text}]" if is_bare_ipv6 else f"//{text}"]

    hosts = []
    for url in urls:
        with suppress(ValueError):
            parts = urlsplit(url.replace("\\", "/"))
            host = unquote(parts.hostname or "")
            if host.isdecimal() and parts.scheme not in _WEB_SCHEMES:
                # A server's own resource identifier, such as `issue://0`.
                continue
            hosts.append(host.encode("idna").decode().lower().rstrip("."))
    return hosts


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        if ":" not in host:
            # `inet_aton` accepts the same decimal, octal and hexadecimal notations as resolvers.
            return ipaddress.IPv4Address(socket.inet_aton(host))
        address = ipaddress.IPv6Address(host)
    except (OSError, ValueError):
        return None
    return address.ipv4_mapped or address
