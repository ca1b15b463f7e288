import pytest
from typer.testing import CliRunner

from squeezr_addons.cli.formatting import escape_control_characters
from squeezr_addons.cli.main import app
from squeezr_addons.store.store import Store
from tests.support.chat import extract_original_id

OUTPUT = b"caf\xe9 \xf0\x9f\x98\x80\r\n" + b"waiting for the database to start\n" * 50 + b"ready\n"


def run_cli(*arguments, **options):
    return CliRunner().invoke(app, arguments, **options)


def test_compress_then_expand_returns_original_bytes():
    compressed = run_cli("compress", "--command", "docker logs db", input=OUTPUT).stdout_bytes
    assert len(compressed) < len(OUTPUT) / 5
    assert compressed.startswith(b"caf\xe9 ")
    original_id = extract_original_id(compressed.decode("latin-1"))
    assert run_cli("expand", original_id).stdout_bytes == OUTPUT
    assert run_cli("expand", original_id, "--pattern", "^ready").stdout == "52:ready"


@pytest.mark.parametrize("variable", ["SQUEEZR_DISABLED", "SQUEEZR_DRY_RUN"])
def test_compress_is_disabled_by_environment_variable(variable):
    assert run_cli("compress", input=OUTPUT, env={variable: "1"}).stdout_bytes == OUTPUT


def test_bypass_persists_and_toggles(home):
    run_cli("bypass", "--on")
    assert Store(home).overrides.get_overrides().bypass
    assert run_cli("compress", input=OUTPUT).stdout_bytes == OUTPUT
    run_cli("bypass")
    assert not Store(home).overrides.get_overrides().bypass


def test_purge_warns_and_requires_confirmation(home):
    Store(home).originals.put_texts({"1": "text"})
    assert "cache miss" in run_cli("purge", input="n\n").stdout
    assert Store(home).originals.get_text("1")
    assert run_cli("purge", "--yes").exit_code == 0
    assert Store(home).originals.get_text("1") is None


def test_control_characters_are_escaped():
    assert escape_control_characters("a\x1b[2J\x9b\tb\n") == "a\\x1b[2J\\x9b\tb\n"
