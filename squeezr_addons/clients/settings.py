"""Reads a client's settings files and command line."""

import io
import json
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from squeezr_addons.errors import SqueezrError
from squeezr_addons.rawjson import Json


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SqueezrError(f"{path}: {error}") from None


def parse_json(text: str, source_name: str) -> Json:
    """Return the object in `text`, which may have comments and trailing commas. Errors name `source_name`."""
    import json5

    return _parse_table(json5.loads, text.strip() or "{}", source_name, "JSON", ValueError)


def read_json(path: Path) -> Json:
    return parse_json(read_text(path), str(path))


def read_plain_json(path: Path) -> Json:
    """Return the object in a machine-written file, which can be too large for the lenient parser."""
    return _parse_table(json.loads, read_text(path).strip() or "{}", str(path), "JSON", ValueError)


def read_toml(path: Path) -> Json:
    return _parse_table(tomllib.loads, read_text(path), str(path), "TOML", ValueError)


def read_yaml(path: Path) -> Json:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    return _parse_table(lambda text: YAML(typ="safe").load(text) or {}, read_text(path), str(path), "YAML", YAMLError)


def read_dotenv(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    variables = dotenv_values(stream=io.StringIO(read_text(path)))
    return {name: value or "" for name, value in variables.items()}


def _parse_table(
    parse: Callable[[str], Json], text: str, source_name: str, format_name: str, error_type: type[Exception]
) -> Json:
    try:
        table = parse(text)
    except error_type as error:
        raise SqueezrError(
            f"{source_name} is not valid {format_name}, so its base URL cannot be known: {error}"
        ) from None
    if not isinstance(table, dict):
        raise SqueezrError(f"{source_name}: expected a {format_name} object, got {type(table).__name__}")
    return table


def merge_settings(*layers: Json) -> Json:
    """Return `layers` merged recursively. Later layers take precedence."""
    result: dict[str, Json] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict) and isinstance(result.get(key), dict):
                result[key] = merge_settings(result[key], value)
            else:
                result[key] = value
    return result


def get_first_variable(environment: Mapping[str, str], *names: str) -> str:
    """Return the first non-empty value among the variables `names`, or an empty string."""
    return next((environment[name] for name in names if environment.get(name)), "")


def iter_option_values(command: Sequence[str], *names: str) -> Iterator[tuple[str, int]]:
    """Yield the value of each occurrence of the option `names`, and the index of the argument after it."""
    for index, argument in enumerate(command[: find_end_of_options(command)]):
        name, separator, value = argument.partition("=")
        if name in names and separator:
            yield value, index + 1
        elif argument in names and index + 1 < len(command):
            yield command[index + 1], index + 2
        elif argument[:2] in names and len(argument) > 2:
            yield argument[2:], index + 1


def list_option_values(command: Sequence[str], *names: str) -> list[str]:
    return [value for value, _ in iter_option_values(command, *names)]


def get_last_option(command: Sequence[str], *names: str) -> str:
    """Return the last value of the option `names`, or an empty string."""
    values = list_option_values(command, *names)
    return values[-1] if values else ""


def find_end_of_options(command: Sequence[str]) -> int:
    """Return the index of `--` in `command`, or its length."""
    return command.index("--") if "--" in command else len(command)
