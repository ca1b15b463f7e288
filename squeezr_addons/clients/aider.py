"""Aider. It has no tools, so it cannot call the expand tool, and only lossless rules apply."""

from pathlib import Path

from squeezr_addons.clients.base import Client, Invocation, LaunchConfig
from squeezr_addons.clients.settings import (
    find_end_of_options,
    get_first_variable,
    get_last_option,
    list_option_values,
    merge_settings,
    read_dotenv,
    read_text,
    read_yaml,
)
from squeezr_addons.rawjson import Json
from squeezr_addons.system import find_repository_root, write_private_file

# The variables that LiteLLM reads, highest precedence first.
_BASE_URL_VARIABLES = {
    "anthropic": ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "gemini": ("GEMINI_API_BASE",),
    "local": ("OLLAMA_API_BASE",),
}


def _find_config_files(invocation: Invocation, name: str) -> list[Path]:
    """Return the files called `name` that Aider loads, lowest precedence first."""
    directories = (Path.home(), find_repository_root(invocation.working_directory), invocation.working_directory)
    paths = [directory / name for directory in directories if directory]
    return [path for path in paths if path.is_file()]


def _load_config(invocation: Invocation) -> Json:
    paths = _find_config_files(invocation, ".aider.conf.yml")
    config_option = get_last_option(invocation.command, "-c", "--config")
    if config_option:
        paths.append(invocation.working_directory / config_option)
    return merge_settings(*map(read_yaml, paths))


def _find_explicit_env_files(invocation: Invocation, config: Json) -> list[Path]:
    """Return a list of the file that `--env-file`, its variable or `config` names, if that file exists."""
    name = get_last_option(invocation.command, "--env-file") or invocation.environment.get("AIDER_ENV_FILE")
    path = invocation.working_directory / (name or config.get("env-file") or "")
    return [path] if path.is_file() else []


def _get_env_assignments(invocation: Invocation, config: Json) -> list[str]:
    """Return the `NAME=VALUE` strings of `--set-env`, or else those of `config`."""
    option_values = list_option_values(invocation.command, "--set-env")
    if option_values:
        return option_values
    config_value = config.get("set-env") or []
    if isinstance(config_value, str):
        return [config_value]
    return [str(assignment) for assignment in config_value]


def _find_upstreams(invocation: Invocation) -> dict[str, str]:
    config = _load_config(invocation)
    environment = dict(invocation.environment)
    for path in (*_find_config_files(invocation, ".env"), *_find_explicit_env_files(invocation, config)):
        environment |= read_dotenv(path)
    for assignment in _get_env_assignments(invocation, config):
        name, _, value = assignment.partition("=")
        environment[name.strip()] = value.strip()
    openai_url = (
        get_last_option(invocation.command, "--openai-api-base")
        or environment.get("AIDER_OPENAI_API_BASE")
        or config.get("openai-api-base")
    )
    if openai_url:
        environment["OPENAI_API_BASE"] = str(openai_url)
    return {provider: get_first_variable(environment, *names) for provider, names in _BASE_URL_VARIABLES.items()}


def _redirect_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    config = _load_config(invocation)
    proxy_variables: dict[str, str] = {}
    for provider, names in _BASE_URL_VARIABLES.items():
        proxy_variables |= dict.fromkeys(names, launch_config.get_provider_url(provider))

    # Its .env files override the environment, and the one given with --env-file overrides the others.
    lines = [read_text(path) for path in _find_explicit_env_files(invocation, config)]
    lines += [f"{name}={url}" for name, url in proxy_variables.items()]
    env_file = launch_config.temp_directory / "aider.env"
    write_private_file(env_file, "\n".join(lines))
    options = ["--env-file", str(env_file)]

    assignments = _get_env_assignments(invocation, config)
    assigned_names = {assignment.partition("=")[0].strip() for assignment in assignments}
    conflicting_names = sorted(proxy_variables.keys() & assigned_names)
    if conflicting_names:
        # A --set-env option replaces all assignments in the config, so those are repeated.
        options += [f"--set-env={assignment}" for assignment in assignments]
        options += [f"--set-env={name}={proxy_variables[name]}" for name in conflicting_names]

    index = find_end_of_options(invocation.command)
    command = [*invocation.command[:index], *options, *invocation.command[index:]]
    return Invocation(command, {**invocation.environment, **proxy_variables}, invocation.working_directory)


CLIENT = Client(
    key="aider",
    name="Aider",
    programs=("aider",),
    user_agents=("litellm/",),
    find_upstreams=_find_upstreams,
    redirect_invocation=_redirect_invocation,
    get_resume_arguments=lambda _: ["--restore-chat-history"],
)
