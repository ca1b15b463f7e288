"""Loads, validates, caches and redacts settings.

The project file overrides the user file, and environment variables override both.
"""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect
from msgspec.structs import asdict, replace

from squeezr_addons.config.schema import ENVIRONMENT_VARIABLES, PROJECT_KEYS, FallbackSettings, Settings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.system import iter_project_directories

USER_FILE = "squeezr.toml"
PROJECT_FILE = ".squeezr.toml"
MAX_FILE_BYTES = 1 << 20
REDACTED = "(hidden)"

_MAX_CACHE_ENTRIES = 256
_ROUTING_SECTIONS = ("proxy", "upstreams", "local")
_BOOLEANS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_SECRET_KEY = re.compile(r"(?:^|_)(?:key|token|secret|password|env|headers|args)$")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\?)\S+")

type Sections = dict[str, dict[str, Any]]

logger = logging.getLogger(__name__)


class ConfigError(SqueezrError):
    """A config file or an environment variable is unreadable or has an invalid value."""


class SettingsCache:
    """Settings for a running process, reloaded when their files change.

    The constructor raises ConfigError as `load_usable_settings` does. After that, an invalid file raises nothing.
    """

    def __init__(self, home: Path) -> None:
        self._home = home
        self._user_file = home / USER_FILE
        self._entries: LruCache[object, tuple[object, Settings]] = LruCache(_MAX_CACHE_ENTRIES)
        self._last_user_sections: Sections | None = None
        self._invalid_projects: set[Path] = set()
        self.get_settings()

    def get_settings(self, project: Path | None = None, variables: Mapping[str, str] | None = None) -> Settings:
        """Return the settings for `project`, with `variables` overriding the process environment.

        While a file or variable is invalid, return FallbackSettings with the last valid values of the user's file.
        """
        variables = variables or {}
        key = (project, tuple(variables.items()))
        project_version = project and _get_file_version(find_project_file(project))
        version = (_get_file_version(self._user_file), project_version)
        cached_version, settings = self._entries.get(key) or (None, None)
        if settings is not None and cached_version == version:
            return settings
        environment = {**os.environ, **variables}
        try:
            self._last_user_sections = _read_sections(self._user_file)
            settings = _merge_layers(self._last_user_sections, project, environment)
        except ConfigError as error:
            if self._last_user_sections is None:
                self._last_user_sections = _read_valid_sections(self._user_file)
            settings = _build_fallback_settings(self._last_user_sections, environment, error)
            logger.error("%s. No new rewrites until this is fixed.", error)
            if project:
                self._invalid_projects.add(project)
        self._entries.put(key, (version, settings))
        return settings

    def list_errors(self) -> list[str]:
        """Return the current errors of the user's file, and of the files of the projects that were requested."""
        errors = []
        for project in (None, *sorted(self._invalid_projects)):
            settings = self.get_settings(project)
            if isinstance(settings, FallbackSettings):
                errors.append(settings.error)
            elif project:
                self._invalid_projects.discard(project)
        return list(dict.fromkeys(errors))


def _get_file_version(path: Path | None) -> tuple[int, int] | None:
    """Return the modification time and size of `path`, or None if there is no such file."""
    if path is None:
        return None
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def load_settings(home: Path, project: Path | None = None, environment: Mapping[str, str] = os.environ) -> Settings:
    """Merge the user file in `home`, the project file for `project` and the variables in `environment`."""
    return _merge_layers(_read_sections(home / USER_FILE), project, environment)


def load_usable_settings(
    home: Path, project: Path | None = None, environment: Mapping[str, str] = os.environ
) -> Settings:
    """Return what `load_settings` does, or FallbackSettings if a file is invalid.

    Raise ConfigError if the error leaves the ports or upstreams unknown, since a request could then go elsewhere.
    """
    try:
        return load_settings(home, project, environment)
    except ConfigError as error:
        return _build_fallback_settings(_read_valid_sections(home / USER_FILE), environment, error)


def _read_valid_sections(path: Path) -> Sections:
    """Return the valid sections of `path`. Raise ConfigError if an invalid one may be a routing section."""
    sections: Sections = {}
    for name, values in (read_toml(path) if os.path.exists(path) else {}).items():
        try:
            sections |= validate_values({name: values}, Settings, str(path))
        except ConfigError:
            section = name.lower().replace("-", "_")
            if section in _ROUTING_SECTIONS or section not in Settings.__struct_fields__:
                raise
    return sections


def _build_fallback_settings(
    user_sections: Sections, environment: Mapping[str, str], error: ConfigError
) -> FallbackSettings:
    """Return `user_sections` with the routing variables of `environment`, and with compression disabled."""
    routing_variables = {
        name: environment[name]
        for name, key in ENVIRONMENT_VARIABLES.items()
        if name in environment and key.partition(".")[0] in _ROUTING_SECTIONS
    }
    settings = _merge_layers(user_sections, None, routing_variables)
    settings = replace(settings, compression=replace(settings.compression, disabled=True))
    return FallbackSettings(**asdict(settings), error=str(error))


def _merge_layers(user_sections: Sections, project: Path | None, environment: Mapping[str, str]) -> Settings:
    layers = [user_sections]
    project_file = project and find_project_file(project)
    if project_file:
        layers.append(_remove_non_project_keys(_read_sections(project_file), project_file))
    for variable, dotted_key in ENVIRONMENT_VARIABLES.items():
        value = environment.get(variable, "").strip()
        if value:
            section, key = dotted_key.split(".")
            layers.append(validate_values({section: {key: value}}, Settings, variable))

    merged: Sections = {}
    for layer in layers:
        for section, values in layer.items():
            merged.setdefault(section, {}).update(values)
    return msgspec.convert(merged, Settings)


def find_project_file(start: Path) -> Path | None:
    """Return the nearest project file in `start` or its parents, up to the repository root."""
    for directory in iter_project_directories(start):
        if os.path.isfile(directory / PROJECT_FILE):
            return directory / PROJECT_FILE
    return None


def read_toml(path: Path) -> dict[str, Any]:
    import tomlkit

    try:
        return tomlkit.parse(read_text(path)).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise ConfigError(f"{path}: {error}") from None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path}: larger than the limit of 1 MB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error}") from None


def _read_sections(path: Path) -> Sections:
    if not os.path.exists(path):
        return {}
    return validate_values(read_toml(path), Settings, str(path))


def _remove_non_project_keys(sections: Sections, path: Path) -> Sections:
    for section, values in sections.items():
        for key in [key for key in values if f"{section}.{key}" not in PROJECT_KEYS]:
            logger.warning("%s: %s.%s is ignored; a project's file may only tune compression", path, section, key)
            del values[key]
    return sections


def validate_values(
    values: Mapping[str, Any], struct: type[msgspec.Struct], origin: str, prefix: str = ""
) -> dict[str, Any]:
    """Return `values` with normalized keys, converted to the field types of `struct`. Sections stay mappings.

    Raise ConfigError for an unknown key or an invalid value. Its message starts with `origin`, and names the key
    after `prefix`.
    """
    field_types = {field.name: field.type for field in msgspec.structs.fields(struct)}
    result: dict[str, Any] = {}
    for raw_key, value in values.items():
        key = str(raw_key).lower().replace("-", "_")
        field_type = field_types.get(key)
        if field_type is None:
            raise ConfigError(f"{origin}: unknown key {prefix}{raw_key}{_suggest_key(prefix + key, struct, prefix)}")
        if _is_section_type(field_type) and isinstance(value, Mapping):
            result[key] = validate_values(value, field_type, origin, f"{prefix}{key}.")
            continue
        type_info = inspect.type_info(field_type)
        try:
            result[key] = msgspec.convert(_normalize_value(value, type_info), field_type, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{origin}: {_describe_invalid_value(prefix + key, value, type_info, error)}") from None
    return result


def _describe_invalid_value(key: str, value: Any, type_info: inspect.Type, error: msgspec.ValidationError) -> str:
    """Return the error message for `value`. In a list or table, it names the invalid item, as in `servers[0].name`."""
    expected = _describe_type(type_info)
    if expected:
        return f"{key} is {_format_invalid_value(value)}; expected {expected}"
    reason, _, item_path = str(error).partition(" - at `$")
    reason = reason.replace("Object missing", "it lacks the").replace("Object contains", "it has the")
    if not reason.startswith("it "):
        reason = f"expected {reason.removeprefix('Expected ')}"
    if item_path:
        return f"{key}{item_path.removesuffix('`')} is not valid; {reason}"
    return f"{key} is {_format_invalid_value(value)}; {reason}"


def _is_section_type(field_type: object) -> bool:
    return isinstance(field_type, type) and issubclass(field_type, msgspec.Struct)


def _normalize_value(value: Any, type_info: inspect.Type) -> Any:
    if not isinstance(value, str) or not isinstance(type_info, inspect.LiteralType | inspect.BoolType):
        return value
    word = value.strip().lower()
    if isinstance(type_info, inspect.BoolType):
        return _BOOLEANS.get(word, word)
    return word


def _format_invalid_value(value: Any) -> str:
    """Return `value` as an error message shows it, without any credentials."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, Mapping) for item in items):
        return "not valid"  # A table can contain a server's API keys.
    if isinstance(value, str) and "://" in value and "@" in value:
        return "a URL with a password"
    return repr(value)


def _describe_type(type_info: inspect.Type) -> str | None:
    match type_info:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.LiteralType(values=values):
            return "one of " + ", ".join(map(str, values))
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType(ge=minimum, le=maximum):
            return _describe_range("a whole number", minimum, maximum)
        case inspect.FloatType(ge=minimum, le=maximum):
            return _describe_range("a number", minimum, maximum)
        case inspect.StrType():
            return "a string"
        case inspect.VarTupleType(item_type=inspect.StrType()):
            return "a list of strings"
        case inspect.StructType():
            return "a table"
    return None


def _describe_range(description: str, minimum: float | None, maximum: float | None) -> str:
    if minimum is not None:
        description += f" from {minimum}"
    if maximum is not None:
        description += f" to {maximum}"
    return description


def _suggest_key(key: str, struct: type[msgspec.Struct], prefix: str) -> str:
    """Return the end of the error message for the unknown `key`: the closest valid key, or else all valid keys."""
    import difflib

    valid_keys = list(_iter_keys(struct, prefix))
    keys_by_name = {valid_key.rpartition(".")[2]: valid_key for valid_key in reversed(valid_keys)}
    matches = difflib.get_close_matches(key.rpartition(".")[2], keys_by_name, n=1)
    if matches:
        return f"; did you mean {keys_by_name[matches[0]]}?"
    return "; the keys here are " + ", ".join(struct.__struct_fields__)


def _iter_keys(struct: type[msgspec.Struct], prefix: str) -> Iterator[str]:
    for field in msgspec.structs.fields(struct):
        yield prefix + field.name
        if _is_section_type(field.type):
            yield from _iter_keys(field.type, f"{prefix}{field.name}.")


def redact_settings(settings: Settings) -> dict[str, Any]:
    """Return `settings` as builtin types with secrets redacted, for display to a user or a model."""
    return dict(_redact_value(msgspec.to_builtins(settings)))


def _redact_value(value: Any, key: str = "") -> Any:
    if value and _SECRET_KEY.search(key):
        return REDACTED
    if isinstance(value, dict):
        return {name: _redact_value(child, name) for name, child in value.items() if child is not None}
    if isinstance(value, list | tuple):
        return [_redact_value(child) for child in value]
    if isinstance(value, str) and "://" in value:
        return _SECRET_IN_URL.sub(REDACTED, value)
    return value
