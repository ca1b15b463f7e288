import pytest

from squeezr_addons.compression.formatters import rules
from squeezr_addons.compression.formatters.apply import format_output
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.config.loader import ConfigError, load_settings

SEED_FORMATTER_TOML = """
[[formatters.custom]]
name = "seed"
commands = ["./bin/Seed load"]
drop = [{ what = "loaded row", line = 'row \\d+' }]
"""
ROWS = "".join(f"row {n} of customers\n" for n in range(30))


def load_custom_formatters(home, toml):
    home.mkdir(exist_ok=True)
    (home / "squeezr.toml").write_text(toml, encoding="utf-8-sig", newline="\r\n")
    return load_settings(home).formatters.custom


def format_command_output(command, text, formatters):
    return format_output(text, classify_call("Bash", {"command": command}), "7", 0, formatters)


def test_custom_formatter_hides_matching_lines_but_not_failures(home):
    rewrite = format_command_output(
        "cd db && bin/seed load",
        ROWS + "row 30 failed: no such table\ndone\n",
        load_custom_formatters(home, SEED_FORMATTER_TOML),
    )
    assert rewrite == "[squeezr: 30 loaded rows omitted; id 7]\nrow 30 failed: no such table\ndone\n"


def test_custom_formatter_replaces_builtin_formatter(home):
    text = "test prices::order ... ok\n" * 30 + "test result: ok. 30 passed\n"
    formatters = load_custom_formatters(home, '[[formatters.custom]]\nname = "whole"\ncommands = ["cargo test"]')
    assert format_command_output("cargo test", text, formatters) is None


def test_project_file_cannot_add_formatter(home, tmp_path, caplog):
    (tmp_path / ".squeezr.toml").write_text(SEED_FORMATTER_TOML)
    assert load_settings(home, tmp_path).formatters.custom == ()
    assert "formatters.custom is ignored" in caplog.text


def test_backtracking_pattern_times_out(home, caplog, monkeypatch):
    monkeypatch.setattr(rules, "_CUSTOM_MATCH_TIMEOUT_SECONDS", 0.02)
    formatters = load_custom_formatters(home, SEED_FORMATTER_TOML.replace("row \\d+", "(a|aa)+$"))
    assert format_command_output("seed load", "a" * 90 + "!\ndone\n", formatters) is None
    assert "too slow" in caplog.text


def test_pattern_may_start_with_inline_flags(home):
    formatters = load_custom_formatters(
        home, SEED_FORMATTER_TOML.replace("'row \\d+'", "'(?i)ROW', unless = '(?i)--ALL'")
    )
    assert "30 loaded rows" in format_command_output("seed load", ROWS + "done\n", formatters)
    assert format_command_output("seed load --all", ROWS + "done\n", formatters) is None


@pytest.mark.parametrize(
    ("valid", "invalid", "reason"),
    [
        ("row \\d+", "row (", "regular expression in formatter seed"),
        ("line =", "lines =", "unknown field `lines`"),
        ('["./bin/Seed load"]', '[" "]', "to have commands"),
        ('"loaded row"', '"a]\\nb"', "what"),
    ],
)
def test_invalid_formatter_error_states_reason(home, valid, invalid, reason):
    with pytest.raises(ConfigError, match=f"squeezr.toml: .*{reason}"):
        load_custom_formatters(home, SEED_FORMATTER_TOML.replace(valid, invalid))
