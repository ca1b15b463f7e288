import pytest

from tests.clients import task
from tests.support import agents
from tests.support.dialects import get_text
from tests.support.model import Model, make_text_block
from tests.support.provider import Provider
from tests.support.proxy import build_clean_environment
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

EDIT_TEMPLATE = "b.py\n```python\n<<<<<<< SEARCH\nvalue = {}\n=======\nvalue = {}\n>>>>>>> REPLACE\n```\n"
APIS = {
    "gpt-4o": ("OPENAI_API_KEY=dummy\nOPENAI_API_BASE={}/gateway/v1\n", "/gateway/v1/chat/completions"),
    "claude-sonnet-4-5": ("ANTHROPIC_API_KEY=dummy\nANTHROPIC_API_BASE={}/gateway\n", "/gateway/v1/messages"),
}


@pytest.mark.parametrize("model", APIS)
def test_launch_compresses_only_repeated_test_output(home, project_directory, offline_variables, model):
    """Two edits each fail the tests, whose output Aider pastes into the chat."""
    (dotenv, path) = APIS[model]
    user_texts_by_request = []

    def respond_to_request(request):
        if len(request["messages"]) <= 2:
            return [make_text_block("A summary of the chat.")]
        user_texts_by_request.append(
            [get_text(message["content"]) for message in request["messages"] if message["role"] == "user"]
        )
        return [
            make_text_block(
                EDIT_TEMPLATE.format(len(user_texts_by_request) - 1, len(user_texts_by_request))
                if len(user_texts_by_request) < 3
                else task.FINAL_RESPONSE
            )
        ]

    provider = (
        Provider(lambda _, request: respond_to_request(request))
        if model == "gpt-4o"
        else Model(respond_to_request, thinking=False)
    )
    (project_directory / "b.py").write_text("value = 0\n")
    (project_directory / "test.sh").write_text("cat a.py; false\n")
    with Upstream(provider.handle_request) as upstream:
        (project_directory / ".env").write_text(dotenv.format(upstream.url))
        environment = build_clean_environment(home, LITELLM_LOCAL_MODEL_COST_MAP="True", **offline_variables)
        flags = [*agents.AIDER_FLAGS, "--model", model, "--edit-format", "diff", "--no-git", "--no-auto-lint"]
        flags += ["--auto-test", "--test-cmd", "sh test.sh", "--max-chat-history-tokens", "100000"]
        task.run_client(
            [agents.install_aider(), *flags, "-m", "Vas-y, 行け.", "a.py", "b.py"], project_directory, environment
        )

    first_output, *repeated_outputs = (
        text for text in user_texts_by_request[-1] if text.startswith("I ran this command")
    )
    assert "\n".join(task.LINES) in first_output
    assert first_output in user_texts_by_request[-2]
    assert "[squeezr: " in repeated_outputs[-1]
    assert task.LINES[50] not in repeated_outputs[-1]
    assert "Vas-y, 行け." in user_texts_by_request[-1]
    assert any("a.py\n```\n" + "\n".join(task.LINES) in text for text in user_texts_by_request[-1])
    assert {received.path for received in upstream.requests} == {path}
    assert (project_directory / "b.py").read_text() == "value = 2\n"
