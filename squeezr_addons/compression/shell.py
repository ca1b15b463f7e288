"""Parses a shell command and classifies its output as file content, a diff, search results or other output.

Nothing is executed or expanded. A log file is other output. `intent` decides on the output of unknown programs.
"""

import re
from dataclasses import dataclass, field
from itertools import pairwise

_MAX_NESTING = 4
_HEREDOC = re.compile(r"(?<!<)<<-?\s*\\?(['\"]?)([A-Za-z_][\w-]*)\1")
_TOKEN = re.compile(
    r"(?P<comment>#[^\n]*)|(?P<redirect>[\d&]?>[>|]?(?:&[\d-])?|\d?<{1,3}-?(?!\())"
    r"|(?P<pipe>\|(?!\|)&?)|(?P<end>&&|\|\||[$<]?\(|[;&\n)`])"
    r"""|(?P<word>(?:[^\s;&|()<>`'"\\$]++|\$(?!\()|\\.|'[^']*+'?|"(?:[^"\\]++|\\.)*+"?)++)""",
    re.DOTALL,
)
_CLOSING_DELIMITERS = {"(": ")", "$(": ")", "<(": ")", "`": "`"}
_QUOTING = re.compile(r"""'([^']*+)'?|"((?:[^"\\]++|\\.)*+)"?|\\(.)""", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_KEYWORDS = frozenset({"if", "then", "else", "elif", "do", "while", "until", "!", "{", "}", "fi", "done", "time"})
_SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh", "fish", "pwsh", "powershell", "cmd"})
_OUTPUT_DEVICES = ("/dev/std", "/dev/fd/", "/dev/tty")
_SCRIPT_FLAG = re.compile(r"-[a-z]*c|-command|/c", re.IGNORECASE)


def _parse_names(words: str) -> frozenset[str]:
    return frozenset(words.split())


_READERS = _parse_names(
    "cat tac nl head tail less more bat batcat zcat bzcat xzcat zless type get-content gc cut paste sort uniq rev "
    "fold fmt pr expand column strings xxd od hexdump base64 iconv dd tr comm join look "
    "gcat ghead gtail zstdcat lz4cat shuf envsubst pygmentize highlight glow mdcat "
)
_SCRIPTED_READERS = frozenset({"sed", "gsed", "awk", "gawk", "mawk", "nawk", "jq", "yq", "xq", "tomlq", "xmllint"})
_SEARCH_PROGRAMS = frozenset(
    {"grep", "egrep", "fgrep", "ggrep", "zgrep", "rg", "ag", "ack", "ugrep", "findstr", "select-string"}
)
_DIFF_PROGRAMS = frozenset({"diff", "colordiff", "sdiff", "delta", "difft"})
_ARCHIVE_PROGRAMS = _parse_names("tar unzip gzip gunzip bzip2 bunzip2 xz unxz zstd")
_LAUNCHERS = _parse_names(
    "sudo doas env command builtin exec nice nohup timeout stdbuf xargs find fd parallel ssh docker podman kubectl "
    "oc wsl busybox chroot vagrant adb uv uvx npx pnpm poetry mise nix-shell "
)
_TRIVIAL_PROGRAMS = frozenset({"cd", "echo", "printf", "pwd", "ls", "true", "test", "[", "for", "set", "export"})
_INTERPRETER = re.compile(r"python[\d.]*|node|deno|bun|tsx|ruby|perl|php")
_READS_IN_SCRIPT = re.compile(
    r"\bopen\b|read_text|read_bytes|[rR]ead(?:Text)?File|File\.|IO\.read|file_get_contents|getsource|json\.tool"
    r"|fileinput|linecache|\s-\w{0,3}[np]\w{0,3}\s"
)

REMOTE_FILE = re.compile(r"raw\.githubusercontent\.com|/raw/|/contents/|^file://")
_LOG_FILE = re.compile(r"\.(?:log|out|output)(?:\.\d+)?$|^/var/log/", re.IGNORECASE)
_FIXTURE = re.compile(r"expected|golden|testdata|fixture|snapshot", re.IGNORECASE)
_SINGLE_FILE = re.compile(r"[^*?$\[{]*(?:\w\.\w+|file)")
_MATCHES_ALL = frozenset({"", ".", "^", ".*", "$", "^.*$"})

_BARE_LINES_FLAG = re.compile(r"-[a-gi-zA-Z]*h[a-zA-Z]*|--no-filename")
_NO_BARE_LINES_FLAG = re.compile(r"-[abd-mo-pr-zA-GI-Z]*[cnqH]\w*|--(?:line-number|with-filename|count|vimgrep)")
_PATCH_FLAGS = ("-p", "--patch", "-u", "-U", "--unified", "-L", "-v", "-c", "--cc", "--word-diff")
_GIT_VALUE_FLAGS = ("-C", "-c", "--git-dir", "--work-tree", "--namespace")
_CONTEXT_FLAG = re.compile(
    r"-[a-zA-Z]*[ABCvz]\d*$|-\d+$|--(?:(?:after-|before-)?context|passthru|invert|multiline)|-U$"
)
_COUNT_FLAG = re.compile(r"-[a-zA-Z]*[ABCMmjd]|--(?:[\w-]*context|max-\w+|threads|depth)")
_NAMES_FLAG = re.compile(r"-[rRiEFwn]*l[rRiEFwn]*|--files(?:-with(?:out)?-match(?:es)?)?")
_VALUE_FLAGS = {"head": "nc", "tail": "nc", "cut": "dfcb", "sort": "kt", "nl": "bwsvin", "column": "s", "fold": "w"}
_EXTRACT_TO_STDOUT_FLAG = re.compile(r"-p|-d?cd?|-?[a-z]*O[a-z]*|--(?:to-)?stdout")


@dataclass(slots=True)
class Stage:
    """One command of a pipeline."""

    words: list[str] = field(default_factory=list)
    input_file: str | None = None
    is_redirected: bool = False
    """True if stdout goes to a file."""

    @property
    def program(self) -> str:
        return get_program_name(self.words[0]) if self.words else ""


type Pipeline = list[Stage]


@dataclass(slots=True)
class OutputType:
    """What a command's output may contain. A chained command can print several types."""

    has_file_content: bool = False
    """The call is known to print a file."""
    may_be_file: bool = False
    """Neither the call nor its output rules out a file. Only `intent.mark_if_possible_file` sets it."""
    files: list[str] = field(default_factory=list)
    has_line_numbers: bool = False
    has_diff: bool = False
    has_search_results: bool = False
    search_patterns: list[str] = field(default_factory=list)
    has_search_context: bool = False
    """The search results include context lines, which an agent uses like a file read."""
    has_other_output: bool = False
    """Another program printed output, which may report failures."""


def get_program_name(word: str) -> str:
    return word.replace("\\", "/").rpartition("/")[2].lower().removesuffix(".exe")


def parse_pipelines(command: str, nesting: int = 0) -> list[Pipeline]:
    """Return every pipeline of `command`, including those inside `sh -c` and substitutions."""
    pipelines: list[Pipeline] = []
    for pipeline in _split_pipelines(_strip_heredocs(command)):
        scripts = []
        if nesting < _MAX_NESTING:
            scripts = [script for stage in pipeline for script in _find_nested_scripts(stage)]
        is_shell_wrapper = scripts and len(pipeline) == 1 and pipeline[0].program in _SHELLS
        if not is_shell_wrapper:
            pipelines.append(pipeline)
        for script in scripts:
            pipelines += parse_pipelines(script, nesting + 1)
    return pipelines


def _split_pipelines(command: str) -> list[Pipeline]:
    current = [Stage()]
    pipelines = [current]
    redirect = ""
    # The closing delimiter of each open substitution or subshell, and the pipeline that resumes after it.
    # A substitution counts as one word of that pipeline. A subshell has no such pipeline.
    stack: list[tuple[str, Pipeline | None]] = []
    for token in _TOKEN.finditer(command.replace("\\\n", " ")):
        text = token[0]
        match token.lastgroup:
            case "end" if stack and text == stack[-1][0]:
                _, outer = stack.pop()
                if outer is None:
                    outer = [Stage()]
                    pipelines.append(outer)
                elif outer[-1].words:
                    outer[-1].words.append("$_")
                current = outer
            case "end":
                if text in _CLOSING_DELIMITERS:
                    stack.append((_CLOSING_DELIMITERS[text], None if text == "(" else current))
                current = [Stage()]
                pipelines.append(current)
            case "pipe":
                current.append(Stage())
            case "redirect":
                redirect = "" if "&" in text[1:] else text
            case "word":
                _add_word(current[-1], _QUOTING.sub(_unquote_match, text), redirect)
                redirect = ""
    pipelines = [[stage for stage in pipeline if stage.words or stage.input_file] for pipeline in pipelines]
    return [pipeline for pipeline in pipelines if pipeline]


def _add_word(stage: Stage, word: str, redirect: str) -> None:
    """Add `word` to `stage`: as the target of the `redirect` operator if there is one, or else as an argument."""
    if redirect == "<":
        stage.input_file = word
    elif redirect == "<<<" and stage.program in _SHELLS:
        stage.words += ["-c", word]
    elif redirect:
        if redirect.startswith((">", "1>", "&>")) and not word.startswith(_OUTPUT_DEVICES):
            stage.is_redirected = True
    elif stage.words or not (word in _KEYWORDS or (_ASSIGNMENT.match(word) and "$(" not in word)):
        stage.words.append(word)


def _unquote_match(match: re.Match[str]) -> str:
    return match[1] or match[3] or re.sub(r'\\(["\\$`])', r"\1", match[2] or "")


def _find_nested_scripts(stage: Stage) -> list[str]:
    words = stage.words
    scripts = [word[word.index("$(") :] for word in words if "$(" in word]
    if any(get_program_name(word) in _SHELLS for word in words):
        scripts += [script for flag, script in pairwise(words) if _SCRIPT_FLAG.fullmatch(flag)]
    elif stage.program in ("ssh", "eval", "watch", "su"):
        scripts += [word for word in words[1:] if " " in word]
    return scripts


def _strip_heredocs(command: str) -> str:
    """Return `command` without its here-documents, except those that a shell reads."""
    if "<<" not in command:
        return command
    lines: list[str] = []
    delimiter = None
    for line in command.split("\n"):
        if delimiter is None:
            lines.append(line)
            heredoc = _HEREDOC.search(line)
            if heredoc and not {*_SHELLS, "ssh"} & set(line[: heredoc.start()].split()):
                delimiter = heredoc[2]
        elif line.strip() == delimiter:
            delimiter = None
    return "\n".join(lines)


def classify_output(pipelines: list[Pipeline], command: str) -> OutputType:
    """Return what the output of `command`, parsed as `pipelines`, may contain."""
    output_type = OutputType()
    has_script_read = bool(_READS_IN_SCRIPT.search(command))
    for pipeline in pipelines:
        if pipeline[-1].is_redirected or pipeline[-1].program == "wc":
            continue
        first_program = pipeline[0].program
        if not (_can_print_files(first_program) or first_program in _TRIVIAL_PROGRAMS):
            output_type.has_other_output = True
        for index, stage in enumerate(pipeline):
            _classify_stage(output_type, stage, has_script_read=has_script_read, is_piped=index > 0)
    return output_type


def is_log_file(path: str) -> bool:
    """Return True if `path` names a log. A test fixture gets edited, so it is never a log, whatever its suffix."""
    return bool(_LOG_FILE.search(path)) and not _FIXTURE.search("/".join(path.split("/")[-3:]))


def is_single_file(path: str) -> bool:
    """Return True if `path` looks like one file, not a directory or a glob."""
    return bool(_SINGLE_FILE.fullmatch(path))


def _classify_stage(output_type: OutputType, stage: Stage, *, has_script_read: bool, is_piped: bool) -> None:
    """Add what `stage` may print to `output_type`."""
    program = stage.program
    arguments = stage.words[1:]
    is_launched = program in _LAUNCHERS
    if is_launched:
        names = map(get_program_name, arguments)
        program_index = next((index for index, name in enumerate(names) if _can_print_files(name)), None)
        if program_index is None:
            return
        program = get_program_name(arguments[program_index])
        arguments = arguments[program_index + 1 :]

    if program == "git":
        _classify_git(output_type, arguments)
    elif program in _SEARCH_PROGRAMS:
        _classify_search(output_type, arguments, is_piped=is_piped and not is_launched)
        output_type.has_file_content |= output_type.has_search_results and _prints_unprefixed_lines(arguments)
    elif program in _DIFF_PROGRAMS or (program == "gh" and "diff" in arguments[:2]):
        output_type.has_diff = True
    elif program in _READERS or program in _SCRIPTED_READERS:
        if program == "nl" or (program == "cat" and {"-n", "--number"} & set(arguments)):
            output_type.has_line_numbers = True
        files = _get_file_operands(program, arguments)
        if stage.input_file:
            files.append(stage.input_file)
        source_files = [path for path in files if not is_log_file(path)]
        output_type.files += source_files
        output_type.has_file_content |= bool(source_files) or (is_launched and not files)
    elif _INTERPRETER.fullmatch(program):
        output_type.has_file_content |= has_script_read and not _is_module_run(arguments)
    elif program in ("curl", "wget", "gh"):
        output_type.has_file_content |= any(map(REMOTE_FILE.search, arguments))
    elif program in _ARCHIVE_PROGRAMS:
        flags = arguments[:1] + [word for word in arguments if word.startswith("-")]
        output_type.has_file_content |= any(map(_EXTRACT_TO_STDOUT_FLAG.fullmatch, flags))
    elif stage.input_file and program in ("", "tee", "read"):
        output_type.has_file_content = True
    elif program not in _TRIVIAL_PROGRAMS:  # For example `hg cat`, `svn diff` and `black --diff`.
        output_type.has_file_content |= bool({"cat", "-cat"} & set(arguments[:4]))
        output_type.has_diff |= "diff" in arguments[:2] or bool({"--diff", "-diff"} & set(arguments))


def _classify_search(output_type: OutputType, arguments: list[str], *, is_piped: bool) -> None:
    operands = [
        word
        for previous_word, word in pairwise(["", *arguments])
        if not word.startswith("-") and not (word.isdigit() and _COUNT_FLAG.fullmatch(previous_word))
    ]
    paths = operands[1:]
    if (is_piped and not paths) or (paths and all(map(is_log_file, paths))):
        return  # The search only filters another program's output.
    if any(map(_NAMES_FLAG.fullmatch, arguments)):
        return
    output_type.has_search_results = True
    output_type.search_patterns += [word for flag, word in pairwise(arguments) if flag == "-e"] or operands[:1]
    if any(map(_CONTEXT_FLAG.match, arguments)) or _MATCHES_ALL & set(operands[:1]):
        output_type.has_search_context = True


def _classify_git(output_type: OutputType, arguments: list[str]) -> None:
    while arguments and arguments[0].startswith("-"):
        option_length = 2 if arguments[0] in _GIT_VALUE_FLAGS else 1
        arguments = arguments[option_length:]
    match arguments:
        case ["grep", *rest]:
            _classify_search(output_type, rest, is_piped=False)
        case ["cat-file" | "blame" | "annotate", *_]:
            output_type.has_file_content = True
        case ["show", *rest]:
            paths = [word.partition(":")[2] for word in rest if ":" in word and not word.startswith("-")]
            if paths:
                output_type.has_file_content = True
                output_type.files += paths
            else:
                output_type.has_diff = True
        case ["diff" | "diff-tree" | "diff-index" | "diff-files" | "range-diff" | "format-patch", *_]:
            output_type.has_diff = True
        case ["log" | "stash" | "status", *rest]:
            output_type.has_diff |= any(word.startswith(_PATCH_FLAGS) for word in rest)


def _prints_unprefixed_lines(arguments: list[str]) -> bool:
    """Return True if a search with `arguments` prints lines without a file name or line number.

    A line such as `image/name:tag` would then be misparsed as a path and its match.
    """
    if any(map(_NO_BARE_LINES_FLAG.fullmatch, arguments)):
        return False
    operands = [word for word in arguments if not word.startswith("-")]
    pattern_count = max(1, arguments.count("-e"))
    paths = [path for path in operands[pattern_count:] if not path.isdigit()]
    return any(map(_BARE_LINES_FLAG.fullmatch, arguments)) or (len(paths) == 1 and is_single_file(paths[0]))


def _can_print_files(program: str) -> bool:
    return (
        program in _READERS
        or program in _SCRIPTED_READERS
        or program in _SEARCH_PROGRAMS
        or program in _DIFF_PROGRAMS
        or program == "git"
        or bool(_INTERPRETER.fullmatch(program))
    )


def _is_module_run(arguments: list[str]) -> bool:
    return arguments[:1] == ["-m"] and arguments[1:2] != ["json.tool"]


def _get_file_operands(program: str, arguments: list[str]) -> list[str]:
    """Return the files that `program` prints when it is run with `arguments`."""
    if program == "tr" or (program in ("sed", "gsed") and any(word.startswith(("-i", "--in-")) for word in arguments)):
        return []
    value_flags = {f"-{letter}" for letter in _VALUE_FLAGS.get(program, "")}
    operands = [
        word
        for previous_word, word in pairwise(["", *arguments])
        if not word.startswith("-") and previous_word not in value_flags
    ]
    has_script_flag = program.endswith("sed") and any(re.match(r"--expression=|-n?e.", word) for word in arguments)
    if program in _SCRIPTED_READERS and not has_script_flag:
        return operands[1:]  # The first operand is the script.
    return operands
