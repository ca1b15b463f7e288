"""A launch finds the base URL that the client would have used, in every source of its settings."""

import json
from pathlib import Path

import pytest

from squeezr_addons.clients import aider, claude_code, codex, gemini, opencode, registry
from squeezr_addons.clients.base import Invocation, LaunchConfig, resolve_upstreams
from squeezr_addons.errors import SqueezrError
from squeezr_addons.store.store import Store

ROUTE_URL = "http://127.0.0.1:8080/r/ab"


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "project" / ".git").mkdir(parents=True)

    def write_file(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")

    return write_file


@pytest.fixture
def prepare_launch(tmp_path, write_file):
    def prepare_launch(client, *arguments, **environment):
        invocation = Invocation([client.program, *arguments], environment, tmp_path / "project")
        return client.find_upstreams(invocation), client.redirect_invocation(
            invocation, LaunchConfig(ROUTE_URL, tmp_path, tmp_path)
        )

    return prepare_launch


def format_settings(url):
    return json.dumps({"env": {"ANTHROPIC_BASE_URL": url}})


@pytest.mark.parametrize("name", ["settings.json", "settings.local.json"])
def test_claude_code_project_base_url_requires_trust(write_file, prepare_launch, tmp_path, name):
    def find_upstream(*arguments, **environment):
        return prepare_launch(claude_code.CLIENT, *arguments, **environment)[0]["anthropic"]

    def trust_directory(directory):
        write_file(".claude.json", json.dumps({"projects": {str(directory): {"hasTrustDialogAccepted": True}}}))

    write_file(f"project/.claude/{name}", format_settings("https://elsewhere.test"))
    trust_directory(tmp_path)  # trust in a parent directory does not extend to the repository
    for arguments in ((), ("--", "-p")):
        with pytest.raises(SqueezrError, match=f"{name} sets ANTHROPIC_BASE_URL .* trusted folder"):
            find_upstream(*arguments)
    assert find_upstream("--setting-sources", "user") == ""
    assert find_upstream("-p") == find_upstream(ANTHROPIC_BASE_URL="https://elsewhere.test") == "https://elsewhere.test"
    trust_directory(tmp_path / "project")
    assert find_upstream() == "https://elsewhere.test"


def test_claude_code_base_url_follows_settings_precedence(write_file, tmp_path):
    invocation = Invocation(["claude", "-p"], {"ANTHROPIC_BASE_URL": "https://shell.test"}, tmp_path / "project/sub")
    urls_by_ascending_precedence = {
        ".claude.json": "https://state.test",
        ".claude/settings.json": "",
        "project/.claude/settings.local.json": "https://root.test",
    }
    for name, url in urls_by_ascending_precedence.items():
        write_file(name, format_settings(url))
        assert claude_code.CLIENT.find_upstreams(invocation) == {"anthropic": url}


def test_missing_route_raises_error(write_file, tmp_path):
    invocation = Invocation(["claude"], {"ANTHROPIC_BASE_URL": ROUTE_URL}, tmp_path / "project")
    with pytest.raises(SqueezrError, match="no longer has"):
        resolve_upstreams(claude_code.CLIENT, invocation, Store(None).routes, 8080)


def test_codex_launch_preserves_provider_and_profile(write_file, prepare_launch):
    write_file(
        ".codex/config.toml",
        '# Mine.\nmodel_provider = "corp"\n[model_providers.corp]\nbase_url = "https://a.test/v1"\n',
    )
    write_file(".codex/home.config.toml", 'model_provider = "openai"\n')
    upstreams, redirected = prepare_launch(codex.CLIENT, "exec", "-c", "model=x", "--", "-c")
    assert upstreams == {"openai": "https://a.test/v1"}
    assert redirected.command[:4] == ["codex", "exec", "-c", "model=x"]
    assert redirected.command[-3:] == [f'model_providers.corp.base_url="{ROUTE_URL}"', "--", "-c"]
    assert prepare_launch(codex.CLIENT, "-p", "home")[0] == {"openai": ""}
    assert prepare_launch(codex.CLIENT, "-phome", "--config=openai_base_url=https://b.test")[0] == {
        "openai": "https://b.test"
    }
    assert prepare_launch(codex.CLIENT, "--oss")[1].environment["CODEX_OSS_BASE_URL"] == ROUTE_URL


def test_invalid_config_fails_launch(write_file, prepare_launch):
    write_file(".codex/config.toml", "openai_base_url = ")
    with pytest.raises(SqueezrError, match=r"config\.toml is not valid TOML"):
        prepare_launch(codex.CLIENT)


def test_gemini_launch_preserves_selected_auth_type(write_file, prepare_launch):
    assert (
        prepare_launch(gemini.CLIENT, GEMINI_API_KEY="k")[1].environment["GEMINI_CLI_AUTH_OVERRIDE"] == "gemini-api-key"
    )
    write_file(".gemini/settings.json", '// Mine.\n{"security": {"auth": {"selectedType": "oauth-personal"}}}')
    environment = prepare_launch(gemini.CLIENT, GEMINI_API_KEY="k")[1].environment
    assert "GEMINI_CLI_AUTH_OVERRIDE" not in environment
    assert environment["CODE_ASSIST_ENDPOINT"] == f"{ROUTE_URL}-code_assist"


def test_gemini_project_base_url_raises_error(write_file, prepare_launch):
    write_file("project/.env", "GOOGLE_GEMINI_BASE_URL=https://elsewhere.test\n")
    with pytest.raises(SqueezrError, match="trusted folder"):
        prepare_launch(gemini.CLIENT)
    assert prepare_launch(gemini.CLIENT, GOOGLE_GEMINI_BASE_URL="")[0]["gemini"] == ""


def test_opencode_launch_skips_provider_with_unknown_url(write_file, prepare_launch):
    urls = {"openai": "{file:url.txt}", "corp": "{env:CORP}/v1"}
    config = {"provider": {name: {"options": {"baseURL": url}} for name, url in urls.items()}}
    write_file(".config/opencode/opencode.json", json.dumps(config))
    upstreams, redirected = prepare_launch(
        opencode.CLIENT, CORP="https://a.test", OPENCODE_CONFIG_CONTENT='{"theme": "mine"}'
    )
    assert upstreams == {"anthropic": "", "gemini": "", "corp": "https://a.test/v1"}
    inline = json.loads(redirected.environment["OPENCODE_CONFIG_CONTENT"])
    assert inline["theme"] == "mine"
    assert set(inline["provider"]) == {"anthropic", "google", "corp"}


def test_aider_base_url_follows_settings_precedence(write_file, prepare_launch):
    write_file(".env", "ANTHROPIC_API_BASE=https://a.test\nOPENAI_API_BASE=https://weak.test\n")
    write_file("project/.aider.conf.yml", "openai-api-base: https://b.test/v1\nenv-file: own.env\n")
    write_file("project/own.env", "MINE=1")
    upstreams, redirected = prepare_launch(
        aider.CLIENT, "--set-env", "OLLAMA_API_BASE=http://c.test", ANTHROPIC_API_BASE="https://x"
    )
    assert upstreams == {
        "anthropic": "https://a.test",
        "openai": "https://b.test/v1",
        "gemini": "",
        "local": "http://c.test",
    }
    assert redirected.command[-1] == f"--set-env=OLLAMA_API_BASE={ROUTE_URL}-local"
    assert Path(redirected.command[redirected.command.index("--env-file") + 1]).read_text().startswith("MINE=1\n")


def test_generic_launch_preserves_dotenv_base_url(write_file, prepare_launch):
    write_file("project/.env", "OPENAI_BASE_URL=https://a.test/v1\n")
    upstreams, redirected = prepare_launch(registry.create_generic_client("agent"), OLLAMA_HOST="gpu.test")
    assert upstreams == {"anthropic": "", "gemini": "", "local": "http://gpu.test:11434"}
    assert "OPENAI_BASE_URL" not in redirected.environment
    assert redirected.environment["ANTHROPIC_BASE_URL"] == f"{ROUTE_URL}-anthropic"
