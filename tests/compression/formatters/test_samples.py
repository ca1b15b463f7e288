import re
from pathlib import Path

import pytest

from squeezr_addons.compression import validation
from squeezr_addons.compression.formatters import apply, catalog
from squeezr_addons.compression.formatters.apply import find_hidden_lines
from squeezr_addons.compression.formatters.catalog import strip_launchers
from squeezr_addons.compression.formatters.rules import PARSERS
from squeezr_addons.compression.tool_calls import classify_call
from tests.compression.formatters.samples import SAMPLES

parametrize_samples = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
FORMATTERS_BY_NAME = {formatter.name: formatter for formatter in catalog.load_builtin_formatters()}


def find_hidden_indexes(sample, lines=None, command=None):
    call = classify_call("Bash", {"command": command or sample.command})
    return set(find_hidden_lines(lines or sample.lines, call, sample.exit_code) or ())


@parametrize_samples
def test_exactly_the_marked_lines_are_hidden(sample):
    assert find_hidden_indexes(sample) == sample.hidden_indexes
    assert find_hidden_indexes(sample, [line + "\r" for line in sample.lines]) == sample.hidden_indexes


@parametrize_samples
def test_formatted_sample_passes_validation(sample, monkeypatch):
    monkeypatch.setattr(apply, "_ALWAYS_REPLACE_LENGTH", 0)
    rewrite = apply.replace_hidden_lines(sample.lines, dict.fromkeys(sample.hidden_indexes, ""), "1")
    assert validation.find_violation(sample.text, rewrite) == ""


@parametrize_samples
def test_script_output_hides_no_additional_lines(sample):
    assert find_hidden_indexes(sample, command="./ci.sh") <= sample.hidden_indexes


def test_every_formatter_has_a_sample_with_hidden_lines():
    assert len(FORMATTERS_BY_NAME) == len(catalog.load_builtin_formatters()) >= 90
    assert {sample.name.partition(".")[0] for sample in SAMPLES if sample.hidden_indexes} == set(FORMATTERS_BY_NAME)


def test_every_command_selects_its_formatter():
    for formatter in catalog.load_builtin_formatters():
        assert formatter.parser in ("", *PARSERS)
        for command in formatter.commands:
            assert formatter in catalog.find_formatters(strip_launchers(command.split()), ()), command


def test_docs_list_origin_of_each_sample():
    page = (Path(__file__).parents[3] / "docs/formatters.md").read_text(encoding="utf-8")
    listed = {}
    for recorded_names, written_names in re.findall(r"^\| \[.*\.toml\) \|(.*)\|(.*)\|$", page, re.MULTILINE):
        listed |= dict.fromkeys(re.findall(r"[\w-]+", recorded_names), "recorded")
        listed |= dict.fromkeys(re.findall(r"[\w-]+", written_names), "written")
    assert listed == {
        sample.name: "recorded" if sample.is_recorded else "written"
        for sample in SAMPLES
        if sample.name in FORMATTERS_BY_NAME
    }
