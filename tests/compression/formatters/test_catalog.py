import pytest

from squeezr_addons.compression.formatters.catalog import select_formatters
from squeezr_addons.compression.tool_calls import classify_call


def select_for_command(command):
    return select_formatters(classify_call("Bash", {"command": command}))


def get_names(formatters):
    return {formatter.name for formatter in formatters}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("cd api && pytest -x", "pytest"),
        ("CI=1 TZ=UTC pytest", "pytest"),
        ("env -u HOME A=b timeout -k 5 60s .venv/bin/python3.12 -W error -m pytest", "pytest"),
        ("uv run --with pytest-cov --frozen pytest 2>&1 | tail -50", "pytest"),
        ("source .venv/bin/activate; poetry run pytest | tee run.txt; echo $?", "pytest"),
        ("bash -lc 'cd api && pytest'", "pytest"),
        ("python manage.py test shop", "unittest"),
        ("npx -y vitest@3 run", "vitest"),
        ("pnpm --filter web exec jest", "jest"),
        ("'C:\\shop\\node_modules\\.bin\\JEST.CMD'", "jest"),
        ("bundle exec rspec", "rspec"),
        ("cargo +nightly test --lib", "cargo-test"),
        ("git -C ../shop -c color.ui=never status", "git-status"),
        ("sudo -u deploy docker compose -f dev.yml up", "docker-compose"),
        ("gh pr checks 12 --watch", "gh-watch"),
    ],
)
def test_formatter_is_selected_through_launchers(command, name):
    assert name in get_names(select_for_command(command).by_command)


@pytest.mark.parametrize("command", ["npm test", "mise run ci", "make check", "./ci.sh", "tail -99 ci.log", ""])
def test_script_output_is_matched_by_shape(command):
    assert {"pytest", "jest", "cargo-test"} <= get_names(select_for_command(command).by_shape)


@pytest.mark.parametrize(
    "command",
    [
        "cat notes.txt",
        "pytest && sed -n 1,9p shop.py",
        "pytest; git diff",
        "grep -rn PASSED docs",
        "pytest -v | grep PASSED",
        "git log -p",
    ],
)
def test_file_content_and_filtered_output_select_no_formatter(command):
    selection = select_for_command(command)
    assert not selection.by_command
    assert not selection.by_shape


def test_program_name_in_argument_selects_no_formatter():
    assert not select_for_command("which pytest").by_command
    assert get_names(select_for_command("git commit -m 'cargo test'").by_command) == {"git-status"}


def test_only_shell_tools_are_matched_by_shape():
    assert not select_formatters(classify_call("WebFetch", {"url": "https://example.com"})).by_shape
    assert select_formatters(classify_call("BashOutput", {"bash_id": "1"})).by_shape


def test_launcher_without_program_selects_no_formatter():
    for command in ["npx", "uv run", "env -u", "< in.log", "sudo " * 5000]:
        assert not select_for_command(command).by_command
