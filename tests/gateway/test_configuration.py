import pytest

from squeezr_addons.config.loader import ConfigError, load_settings
from squeezr_addons.config.schema import McpServerSettings
from squeezr_addons.gateway.services import load_gateway_config

YAML_CONFIG = """\
proxy: {host: 127.0.0.1, port: 4000}  # a comment
token_limits: {safe_limit: 500, squeeze_trigger: 900, absolute_max: 4000}
squeeze: {layer1_pruner: true, layer2_semantic: false, layer3_synthesizer: true}
cache: {enabled: false, max_entries: 9, ttl_seconds: 30}
upstream_servers:
  - {name: files, url: "http://localhost:3001"}
policy: {blocked_commands: [shred], blocked_network: ["10."], hitl_commands: []}
circuit_breaker: {window_size: 7, failure_threshold: 4}
synthesizer: {model: small, ollama_url: "http://localhost:1", max_summary_tokens: 100}
embeddings: {model_name: all-MiniLM-L6-v2}
logging: {level: INFO, show_tokens: true}
"""


def test_yaml_file_with_bom_and_crlf_is_loaded(home, tmp_path):
    path = tmp_path / "config.YAML"
    path.write_text(YAML_CONFIG, encoding="utf-8-sig", newline="\r\n")
    config = load_gateway_config(home, path)
    assert config.servers == (McpServerSettings("files", url="http://localhost:3001"),)
    assert (config.port, config.squeeze_trigger, config.select, config.cache_seconds) == (4000, 900, False, 30)
    assert (config.approval_commands, config.breaker_failures, config.summary_model) == ((), 4, "small")


@pytest.mark.parametrize(
    ("name", "text", "expected_error"),
    [
        ("a.yaml", "proxy: {host: 0.0.0.0}", "listens only on 127.0.0.1"),
        ("a.yaml", "policy: {blocked_comands: []}", "did you mean policy.blocked_commands"),
        ("a.yaml", "a: 1\nb: [SECRET", "at line 2"),
        ("a.yaml", "- 1", "expected sections"),
        ("a.yaml", "token_limits: {safe_limit: 5000}", "they are 5000, 2000 and 8000"),
        ("a.yaml", "upstream_servers: [{name: a, command: x}, {name: a, command: y}]", "2 servers have the name 'a'"),
        ("a.toml", "[[gateway.servers]]\nname = 'a'\nenv = {KEY = 'SECRET'}", "either a command or a url"),
        ("a.toml", "[[gateway.servers]]\nname = 'a'\ncomand = 'x'", "unknown field `comand`"),
        ("a.toml", "[[gateway.servers]]\ncommand = 'x'", "it lacks the required field `name`"),
        ("a.toml", "[[gateway.servers]]\nname = ''\ncommand = 'x'", "name is not valid; expected `str`"),
        ("a.yaml", "proxy:\n  port:3030", "proxy must be a section"),
        ("a.toml", "[gateway]\nport = 0", "gateway.port is 0"),
    ],
)
def test_config_error_gives_the_reason_without_secrets(home, tmp_path, name, text, expected_error):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=expected_error) as exc_info:
        load_gateway_config(home, tmp_path / name)
    assert "SECRET" not in str(exc_info.value)


def test_project_config_cannot_set_gateway_settings(home, tmp_path):
    text = "[gateway]\nblocked_commands = []\n[[gateway.servers]]\nname = 'a'\ncommand = 'x'"
    (tmp_path / ".squeezr.toml").write_text(text)
    assert load_settings(home, tmp_path).gateway == load_settings(home).gateway
