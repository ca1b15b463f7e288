"""The commands, options, config keys, variables and links in README.md and docs/ exist."""

import re
import tomllib
from functools import cache
from itertools import takewhile
from pathlib import Path

import msgspec
import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from squeezr_addons.cli.main import app
from squeezr_addons.config.loader import validate_values
from squeezr_addons.config.schema import ENVIRONMENT_VARIABLES, PROJECT_KEYS, Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DEFAULTS = msgspec.to_builtins(Settings())
SQUEEZR_COMMAND = re.compile(r"(?:^|[|;&(] ?|scripts/|run )squeezr ([^#|;&)>\n]+)", re.MULTILINE)
OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")
# The docs also name these options of clients and other programs.
FOREIGN_OPTIONS = {"--dashboard", "--env-file", "--extension", "--jq", "--oss", "--reporter", "--settings", "--zen"}

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def parse_page(page):
    """Return the Markdown tokens of `page`, each followed by its children."""
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in [block, *(block.children or [])]]


def list_code_spans(page):
    return [token.content for token in parse_page(page) if token.type == "code_inline"]


def list_code_blocks(page, language):
    return [token.content for token in parse_page(page) if token.type == "fence" and token.info == language]


def list_table_rows(page):
    lines = page.read_text(encoding="utf-8").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]


def list_anchors(page):
    """Return the anchor of each heading, as GitHub derives it."""
    tokens = parse_page(page)
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def iter_commands(command, path=()):
    yield path, command
    for name in command.list_commands(None) if hasattr(command, "list_commands") else []:
        yield from iter_commands(command.get_command(None, name), (*path, name))


def list_options(command):
    names = [name for parameter in command.params for name in [*parameter.opts, *parameter.secondary_opts]]
    return {"--help", *(name for name in names if name.startswith("--"))}


def is_config_key(dotted_key):
    section, _, key = dotted_key.partition(".")
    return key in DEFAULTS.get(section, {})


def find_command_errors(commands, command_line):
    """Return the unknown subcommands, options and config keys in `command_line`, the text after "squeezr"."""
    words = list(takewhile(lambda word: word != "--", command_line.removeprefix("help").split()))
    path = ()
    while words and hasattr(commands[path], "list_commands") and re.fullmatch(r"[a-z][a-z-]*", words[0]):
        path = (*path, words.pop(0))
        if path not in commands:
            return [" ".join(path)]
    errors = sorted(set(OPTION.findall(" ".join(words))) - list_options(commands[path]))
    if path == ("config",) and words and words[0][0].islower() and not is_config_key(words[0]):
        errors.append(words[0])
    return errors


@pytest.fixture(scope="module")
def commands():
    return dict(iter_commands(get_command(app)))


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("gain --json", []),
        ("run --yes -- claude --resume", []),
        ("gian", ["gian"]),
        ("mcp start", ["mcp start"]),
        ("gain --yes", ["--yes"]),
        ("config compression.mood soft", ["compression.mood"]),
    ],
)
def test_find_command_errors(commands, command_line, expected):
    assert find_command_errors(commands, command_line) == expected


@for_each_page
def test_commands_exist(page, commands):
    code = "\n".join([*list_code_spans(page), *list_code_blocks(page, "sh")])
    errors = {line: find_command_errors(commands, line) for line in SQUEEZR_COMMAND.findall(code)}
    assert {line: names for line, names in errors.items() if names} == {}


@for_each_page
def test_options_without_command_exist(page, commands):
    options = {match[0] for match in map(OPTION.match, list_code_spans(page)) if match}
    assert options.difference(FOREIGN_OPTIONS, *map(list_options, commands.values())) == set()


def test_command_reference_matches_cli(commands):
    documented = {}
    for names, _, options in list_table_rows(ROOT / "docs/commands.md"):
        first_path, *other_paths = (tuple(name.split()) for name in re.findall(r"`([a-z][a-z ]*)[^`]*`", names))
        paths = [first_path, *((*first_path[:-1], *path) for path in other_paths)]
        assert set(paths) <= commands.keys()
        row_options = set(OPTION.findall(options))
        assert row_options.difference(*(list_options(commands[path]) for path in paths)) == set(), names
        for path in paths:
            documented.setdefault(path, set()).update(row_options)

    for path, command in commands.items():
        if hasattr(command, "list_commands") and path not in documented:
            continue
        assert path in documented
        for parameter in command.params:
            if parameter.param_type_name == "option" and not parameter.hidden:
                assert documented[path] & {*parameter.opts, *parameter.secondary_opts}, (path, parameter.opts)


@for_each_page
def test_config_keys_exist(page):
    matches = (re.match(r"(\w+)\.(?!py\b|toml\b|json\b|md\b)\w+", span) for span in list_code_spans(page))
    keys = [match[0] for match in matches if match and match[1] in DEFAULTS]
    assert [key for key in keys if not is_config_key(key)] == []


@for_each_page
def test_config_examples_are_valid(page):
    for example in list_code_blocks(page, "toml"):
        values = tomllib.loads(example)
        if values.keys() & DEFAULTS.keys():  # The other examples are clients' config files.
            assert validate_values(values, Settings, page.name).keys() == values.keys()


def test_config_reference_matches_schema():
    rows = [row for row in list_table_rows(ROOT / "docs/configuration.md") if len(row) == 5]
    project_keys = set()
    for names, default, variable, project_mark, _ in rows:
        first_key, *other_names = re.findall(r"`(.+?)`", names)
        section, name = first_key.split(".")
        keys = [first_key, *(f"{section}.{other_name}" for other_name in other_names)]
        assert all(map(is_config_key, keys)), keys
        if default.startswith("`"):
            assert default.strip('`"') == msgspec.json.encode(DEFAULTS[section][name]).decode().strip('"'), first_key
        if variable:
            assert ENVIRONMENT_VARIABLES[variable.split("`")[1]] == first_key
        if project_mark:
            project_keys.update(keys)
    assert project_keys == PROJECT_KEYS


def test_variables_exist():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("squeezr_addons/**/*.py"))
    # A name that the source builds with an f-string matches any word in place of the expression.
    names = set(re.findall(r"SQUEEZR_(?:[A-Z_]|(?<=AI_)\{.+?\})+", source))
    pattern = "|".join(re.sub(r"\{.+?\}", "[A-Z]+", name) for name in names)
    documented = {name for page in PAGES for name in re.findall(r"SQUEEZR_[A-Z_]+", page.read_text(encoding="utf-8"))}
    assert [name for name in documented if not re.fullmatch(pattern, name)] == []


@for_each_page
def test_relative_links_resolve(page):
    urls = [token.attrs.get("href") or token.attrs.get("src") for token in parse_page(page)]
    broken_urls = []
    for url in filter(None, urls):
        if "://" in url:
            continue
        path, _, anchor = url.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_urls.append(url)
    assert broken_urls == []
