"""Selects the formatters for a tool call: by its command if that names the program, or else by the output's shape."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path

import msgspec

from squeezr_addons.compression.shell import Pipeline, get_program_name
from squeezr_addons.compression.tool_calls import CallInfo
from squeezr_addons.config.schema import Formatter

_MAX_WORDS = 200
_LAUNCHERS = re.compile(
    r"(?:sudo|doas|env|command|exec|nice|nohup|stdbuf|unbuffer|xvfb-run|cross-env|corepack|npx|bunx|pnpx|uvx|rtk"
    r"|g?timeout [\d.]+[smh]?|(?:uv|poetry|pipenv|pdm|pipx|rye|conda|pixi) run|uv tool run|bundle exec"
    r"|(?:npm|pnpm|yarn|bun) (?:exec|dlx|x)|python|py|coverage run) "
)
# Options that take a value and come before a subcommand or a launched program.
_VALUE_OPTIONS = {
    program: frozenset(options.split())
    for programs, options in {
        "git": "-C -c --git-dir --work-tree",
        "gh": "-R --repo",
        "go": "-C",
        "npm pnpm yarn bun npx": "-C --dir --cwd --prefix -F --filter --workspace -p --package",
        "uv uvx poetry pipx": "--with --from -p --python --project --directory --package --extra --group -C",
        "conda": "-n --name -p --prefix",
        "sudo doas env nice": "-u -g -n -C",
        "timeout gtimeout": "-k -s",
        "python": "-W -X",
        "docker podman docker-compose": "-f --file -p --project-name --profile --env-file --context",
        "kubectl oc helm": "-n --namespace --context --kubeconfig",
        "aws": "--profile --region",
    }.items()
    for program in programs.split()
}
_VERSIONED_PROGRAM = re.compile(r"(python|pip|gcc|g\+\+|clang|clang\+\+)-?[\d.]+|([^@]+)@.*|(.+)\.(?:cmd|bat)")
_SILENT_PROGRAMS = frozenset(
    {"cd", "pushd", "popd", "export", "unset", "set", "source", ".", "sleep", "true", "mkdir", "wait"}
)
_ECHO_PROGRAMS = frozenset({"echo", "printf"})
_PASS_THROUGH = frozenset({"head", "tail", "tee", "cat"})
_SHELL_TOOL = re.compile(r"bash|shell|exec|terminal|stdin|output|command", re.IGNORECASE)


class BuiltinFormatter(Formatter, frozen=True, forbid_unknown_fields=True):
    parser: str = ""
    """A key of rules.PARSERS, for output that line patterns cannot describe."""
    listing: bool = False
    """The hidden lines are entries that the command lists, and not noise. Hiding them counts as sampling."""
    echoes_commands: bool = False
    """The hidden lines are commands. The first one with each set of options stays, since options are not noise."""


@dataclass(slots=True)
class FormatterSelection:
    by_command: list[Formatter] = field(default_factory=list)
    """The formatters of the only command that prints output."""
    by_shape: list[Formatter] = field(default_factory=list)
    """The formatters that apply if their `shape` pattern matches a line of the output."""
    is_chained: bool = False
    can_sample: bool = True
    """If False, built-in formatters hide only noise: no entry of a listing, and no match after the first few."""
    echoed_lines: set[str] = field(default_factory=set)
    """The lines that the command prints with `echo` or `printf`."""


@cache
def load_builtin_formatters() -> tuple[BuiltinFormatter, ...]:
    """Return the formatters in data/*.toml."""
    paths = sorted(Path(__file__).with_name("data").glob("*.toml"))
    tables = [msgspec.toml.decode(path.read_bytes(), type=dict[str, list[BuiltinFormatter]]) for path in paths]
    return tuple(formatter for table in tables for formatter in table["formatter"])


def select_formatters(call: CallInfo, custom: Sequence[Formatter] = ()) -> FormatterSelection:
    """Return the `custom` and built-in formatters that may apply to the output of `call`."""
    if call.is_exact or not (call.command or call.output_type.files or _SHELL_TOOL.search(call.tool)):
        return FormatterSelection()
    pipelines = [pipeline for pipeline in call.pipelines if _has_output(pipeline)]
    # The agent requested exactly the lines that it filtered with a program such as grep or awk.
    if any(stage.program not in _PASS_THROUGH for pipeline in pipelines for stage in pipeline[1:]):
        return FormatterSelection()

    by_pipeline = [find_formatters(strip_launchers(pipeline[0].words), custom) for pipeline in pipelines]
    candidates = list(dict.fromkeys(formatter for formatters in by_pipeline for formatter in formatters))
    selection = FormatterSelection(is_chained=len(pipelines) > 1)
    selection.echoed_lines = {
        " ".join(stage.words[1:]) for stage, *_ in call.pipelines if stage.program in _ECHO_PROGRAMS
    }
    if not selection.is_chained:
        selection.by_command = candidates
    has_unknown_program = not (by_pipeline and all(by_pipeline))
    if has_unknown_program or any(formatter.runs_others for formatter in candidates):
        candidates = [*custom, *load_builtin_formatters()]
    selection.by_shape = [
        formatter for formatter in candidates if formatter.shape and formatter not in selection.by_command
    ]
    return selection


def _has_output(pipeline: Pipeline) -> bool:
    """Return True if `pipeline` prints more than echoed text. Redirected output belongs to the command reading it."""
    if pipeline[-1].is_redirected:
        return False
    return len(pipeline) > 1 or pipeline[0].program not in _SILENT_PROGRAMS | _ECHO_PROGRAMS


def find_formatters(words: Sequence[str], custom: Iterable[Formatter]) -> list[Formatter]:
    """Return the formatters for the command `words`. Matching `custom` formatters replace the built-in ones."""
    return _filter_by_command(words, custom) or _filter_by_command(words, _index_by_program().get(words[0], ()))


@cache
def _index_by_program() -> dict[str, list[Formatter]]:
    index: dict[str, list[Formatter]] = {}
    for formatter in load_builtin_formatters():
        for program in {command.split()[0] for command in formatter.commands}:
            index.setdefault(program, []).append(formatter)
    return index


def _filter_by_command(words: Sequence[str], formatters: Iterable[Formatter]) -> list[Formatter]:
    return [
        formatter
        for formatter in formatters
        if any(_is_command_match(command, words) for command in formatter.commands)
    ]


def _is_command_match(command: str, words: Sequence[str]) -> bool:
    """Return True if `words` runs `command`: its subcommands are the first operands, and its flags occur anywhere."""
    program, *arguments = command.split()
    if get_program_name(program) != words[0]:
        return False
    subcommands = [word for word in arguments if not word.startswith("-")]
    operands = [word for word in words[1:] if not word.startswith(("-", "+"))]
    return operands[: len(subcommands)] == subcommands and all(word in words for word in arguments)


def strip_launchers(words: Sequence[str]) -> list[str]:
    """Return the program that `words` finally runs and its arguments, without launchers and option values."""
    words = list(words[:_MAX_WORDS]) or [""]
    while True:
        program = _normalize_program_name(words[0])
        value_options = _VALUE_OPTIONS.get(program, frozenset())
        operand_indexes = [
            index
            for index, word in enumerate(words)
            if index and not (word.startswith("-") or "=" in word or words[index - 1] in value_options)
        ]
        launcher = _LAUNCHERS.match(" ".join([program, *(words[index] for index in operand_indexes[:3])]))
        if launcher is None:
            return [program, *(word for previous_word, word in pairwise(words) if previous_word not in value_options)]
        launcher_operand_count = launcher[0].count(" ") - 1
        if launcher_operand_count >= len(operand_indexes):
            return [program]
        words = words[operand_indexes[launcher_operand_count] :]


def _normalize_program_name(word: str) -> str:
    """Return the program name in `word` without a version or a Windows script suffix."""
    name = get_program_name(word)
    match = _VERSIONED_PROGRAM.fullmatch(name)
    if match:
        return match[match.lastindex or 0]
    return name
