import pytest

from squeezr_addons.clients.base import Invocation, LaunchConfig
from squeezr_addons.clients.claude_code import CLIENT


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, "true"), ({"ENABLE_TOOL_SEARCH": "false"}, "false"), ({"ANTHROPIC_BASE_URL": "https://gateway.test"}, None)],
)
def test_launch_preserves_tool_search_default(tmp_path, environment, expected):
    invocation = Invocation(["claude"], environment | {"CLAUDE_CONFIG_DIR": str(tmp_path / "none")}, tmp_path)
    redirected = CLIENT.redirect_invocation(invocation, LaunchConfig("http://127.0.0.1:8080/r/ab", tmp_path, tmp_path))
    assert redirected.environment.get("ENABLE_TOOL_SEARCH") == expected
