"""Commands that read or change settings and stored state: `config`, `ai`, `bypass` and `purge`."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from squeezr_addons.cli.formatting import escape_control_characters
from squeezr_addons.cli.output import JsonOption, YesOption, print_json, print_lines, print_warnings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import get_home_directory

_MAX_KEY_BYTES = 10_000

app = typer.Typer()
ai_app = typer.Typer(add_completion=False)
app.add_typer(ai_app, name="ai")


@app.command("config")
def show_or_set_config(
    key: Annotated[str | None, typer.Argument(help="Such as compression.mode.")] = None,
    value: Annotated[str | None, typer.Argument(help="A new value for it, written to your squeezr.toml.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the settings that apply in this directory, or set one."""
    if key and value is not None:
        _set_config_value(key, value)
    else:
        _print_config(key, as_json=as_json)


def _print_config(key: str | None, *, as_json: bool) -> None:
    """Print the setting or section at the dotted `key`, or all settings if there is no key."""
    import tomlkit

    from squeezr_addons.config.loader import USER_FILE, find_project_file, load_settings, redact_settings

    home = get_home_directory()
    value: Any = redact_settings(load_settings(home, Path.cwd()))
    if key:
        for name in key.lower().replace("-", "_").split("."):
            if not isinstance(value, dict) or name not in value:
                raise SqueezrError(f"there is no setting {key!r}; `squeezr config` lists them")
            value = value[name]
    if as_json:
        print_json(value)
    elif isinstance(value, dict):
        sources = filter(None, (home / USER_FILE, find_project_file(Path.cwd()), "SQUEEZR_ variables"))
        print_lines(f"# Defaults, then {', then '.join(map(str, sources))}", tomlkit.dumps(value).rstrip())
    elif isinstance(value, str):
        print_lines(value)
    else:
        print_lines(tomlkit.item(value).as_string())


def _set_config_value(key: str, value: Any) -> None:
    """Write `value` to the dotted `key` of the user's config file. A TOML array is parsed first."""
    import tomllib

    from squeezr_addons.config.schema import ENVIRONMENT_VARIABLES
    from squeezr_addons.edits.operations import set_config_values
    from squeezr_addons.store.store import open_existing_store

    section, separator, name = key.partition(".")
    if not separator:
        raise SqueezrError(f"{key!r} names no section; expected a key such as compression.mode")
    if key in ("proxy.port", "proxy.mitm_port"):
        raise SqueezrError("`squeezr ports` changes a port, and moves the proxy and the clients with it")
    if value.startswith("["):
        with suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {value}")["value"]
    home = get_home_directory()
    set_config_values(home, section, {name: value})
    if key == "compression.mode":  # a mode set in the dashboard would otherwise still override the file
        open_existing_store(home).overrides.update_overrides(mode=None)
    print_lines(f"{key} is set.")
    for variable, variable_key in ENVIRONMENT_VARIABLES.items():
        if variable_key == key and os.getenv(variable):
            print_warnings([f"{variable} overrides it."])


@ai_app.callback(invoke_without_command=True)
def show_ai_status(
    context: typer.Context,
    on: Annotated[bool | None, typer.Option("--on/--off", help="The switch survives a restart.")] = None,
) -> None:
    """Show the state of AI compression, or switch it on or off."""
    from squeezr_addons.ai.backends import PROVIDERS
    from squeezr_addons.ai.rate_limits import get_ai_status
    from squeezr_addons.config.loader import load_settings
    from squeezr_addons.store.store import Store

    home = get_home_directory()
    store = Store(home)
    if on is not None:
        store.overrides.update_overrides(ai=on)
    if context.invoked_subcommand:
        return
    status = get_ai_status(store, load_settings(home))
    governor = status.governor + _format_remaining_time(status.paused_seconds)
    rows = {
        "AI compression": "on" if status.is_enabled else "off",
        "Backend": status.backend_error or f"{status.backend} ({status.model})",
        "Breaker": status.breaker + _format_remaining_time(status.breaker_seconds),
        "Last failure": status.last_error,
        "Governor": f"{governor}, texts from {status.min_length} characters",
    }
    if status.backend in ("auto", *PROVIDERS):
        rows["Cloud calls"] = f"{status.cloud_calls} of {status.cloud_limit} in the last 5 minutes"
    rows["Texts"] = ", ".join(f"{count} {outcome}" for outcome, count in status.outcomes.items())
    for label, value in rows.items():
        if value:
            typer.echo(f"{label:<16}{escape_control_characters(value)}")


def _format_remaining_time(seconds: int) -> str:
    return f" for {seconds} s more" if seconds else ""


@ai_app.command("key")
def store_api_key(
    backend: Annotated[str, typer.Argument(help="haiku, gpt-mini or gemini-flash.")],
    remove: Annotated[bool, typer.Option("--remove", help="Delete the stored key.")] = False,
) -> None:
    """Store the API key of a cloud backend, from a prompt or standard input."""
    from squeezr_addons.ai.backends import get_key_path, save_key

    home = get_home_directory()
    backend = backend.lower()
    key_path = get_key_path(backend, home)
    if remove:
        key_path.unlink(missing_ok=True)
        typer.echo(f"No key is stored for {backend}.")
        return
    save_key(backend, home, _read_api_key())
    print_lines(f"Stored in {key_path}.")


def _read_api_key() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("API key", hide_input=True))
    return sys.stdin.buffer.read(_MAX_KEY_BYTES).decode(errors="replace")


@app.command("bypass")
def set_bypass(on: Annotated[bool | None, typer.Option("--on/--off", help="With neither, it toggles.")] = None) -> None:
    """Stop or resume new rewrites. The switch survives a restart."""
    from squeezr_addons.store.store import Store

    overrides = Store(get_home_directory()).overrides
    if on is None:
        on = not overrides.get_overrides().bypass
    if overrides.update_overrides(bypass=on).bypass:
        typer.echo("Bypass is on: nothing new is rewritten. Stored rewrites still apply, which keeps the cache.")
    else:
        typer.echo("Bypass is off.")


@app.command("purge")
def purge_store(yes: YesOption = False) -> None:
    """Delete the rewrite log and every stored original."""
    from squeezr_addons.store.database import list_corrupt_stores
    from squeezr_addons.store.store import STORE_FILE, Store

    typer.echo(
        "This deletes the rewrite log and every stored original. A conversation that is resumed afterwards pays"
        " for one cache miss and loses its earlier thinking; Claude Code recovers by itself."
    )
    if not yes:
        typer.confirm("Delete them?", abort=True)
    home = get_home_directory()
    Store(home).retention.purge_conversations()
    for corrupt_store in list_corrupt_stores(home / STORE_FILE):  # these contain originals too
        for path in corrupt_store.parent.glob(f"{corrupt_store.name}*"):
            path.unlink()
    typer.echo("Deleted.")
