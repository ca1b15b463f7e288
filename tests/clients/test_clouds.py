"""The real Claude Code and Anthropic's SDK against a mock of each cloud, in a network namespace with only loopback."""

import json
import sys

import pytest

from squeezr_addons.accounting.models import Period
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.store.store import Store
from tests.addons.test_other_apis import build_reread_conversation
from tests.clients import compaction_task, task
from tests.clients.compaction_task import REMOVED_LINES, list_index_ids, make_call
from tests.clients.test_claude_code_compaction import EXPAND_TOOL, Session, assert_read_from_cache
from tests.support.clouds import AWS_VARIABLES, NO_METADATA_VARIABLES, MockCloud, run_in_loopback_namespace
from tests.support.compaction import list_marker_ttls
from tests.support.model import Model, get_result_texts, make_text_block
from tests.support.proxy import build_clean_environment, wait_until
from tests.support.tools import CLAUDE_VARIABLES, install_claude_code
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

TOKENS = {"vertex": "ya29.dummy", "foundry": "dummy0foundry0key"}
VARIABLES_BY_CLOUD = {
    "bedrock": AWS_VARIABLES | {"ANTHROPIC_MODEL": "eu.anthropic.claude-opus-5-5"},
    "mantle": AWS_VARIABLES | {"ANTHROPIC_MODEL": "anthropic.claude-opus-5-5"},
    "vertex": {
        "ANTHROPIC_MODEL": "claude-opus-5-5",
        "CLOUD_ML_REGION": "us-east5",
        "ANTHROPIC_VERTEX_PROJECT_ID": "p",
        "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
        "ANTHROPIC_CUSTOM_HEADERS": f"Authorization: Bearer {TOKENS['vertex']}",
    },
    "foundry": {
        "ANTHROPIC_MODEL": "claude-opus-5-5",
        "ANTHROPIC_FOUNDRY_RESOURCE": "my-resource",
        "ANTHROPIC_FOUNDRY_API_KEY": TOKENS["foundry"],
    },
}
SDK_PROGRAM = """
import json, pathlib, sys, anthropic

if sys.argv[1] == "bedrock":
    client, model = anthropic.AnthropicBedrock(), sys.argv[2]
else:
    client, model = anthropic.AnthropicVertex(region="us-east5", project_id="p", access_token="ya29.dummy"), sys.argv[2]
first, second = json.loads(pathlib.Path("requests.json").read_text())
print(client.messages.create(model=model, max_tokens=9, messages=first).content[0].text)
with client.messages.stream(model=model, max_tokens=9, messages=second) as stream:
    print("".join(stream.text_stream))
"""


def wait_for_totals(home, request_count):
    statistics = UsageStatistics(Store(home))
    wait_until(lambda: statistics.get_summary(Period("all")).totals.requests >= request_count)
    return statistics.get_summary(Period("all")).totals


@pytest.mark.parametrize("cloud", VARIABLES_BY_CLOUD)
def test_claude_code_session_on_cloud(request, home, project_directory, cloud):
    install_claude_code()
    if run_in_loopback_namespace(request):
        return
    compaction_task.create_files(project_directory, home)
    session = Session(project_directory)
    provider = session.provider
    # On a cloud, Claude Code first checks with short requests that its models are available.
    respond_to_turn = provider.respond
    provider.respond = lambda body: respond_to_turn(body) if body.get("tools") else [make_text_block("Available.")]
    mock_cloud = MockCloud(cloud, provider.handle_request, TOKENS.get(cloud, ""))
    expand_results = []
    reads = []

    def generate_expand_and_reread():
        results = yield from compaction_task.expand_removed_read(
            session.main, lambda **arguments: make_call(EXPAND_TOOL, **arguments)
        )
        expand_results.extend(results)
        reads.append((yield session.make_read_call("a.py")))
        reads.append((yield make_call("Bash", command="cat a.py")))

    with Upstream(mock_cloud.handle_request) as upstream:
        variables = CLAUDE_VARIABLES | NO_METADATA_VARIABLES | {f"SQUEEZR_{cloud.upper()}_UPSTREAM": upstream.url}
        del variables["ANTHROPIC_API_KEY"]
        session.environment = build_clean_environment(home, SQUEEZR_CACHE_TTL="1h", **variables)
        # Only its settings select the cloud.
        settings_path = home.parent / "user" / ".claude" / "settings.json"
        settings_path.parent.mkdir()
        cloud_variables = VARIABLES_BY_CLOUD[cloud] | {f"CLAUDE_CODE_USE_{cloud.upper()}": "1"}
        settings_path.write_text(json.dumps({"env": cloud_variables}))
        port = int(session.environment["SQUEEZR_PORT"])
        with session.start_claude() as claude:
            assert set(list_marker_ttls(session.read_files(claude))) == {"1h"}
            tokens_before = provider.exchanges[-1].prompt_tokens
            compacted = session.run_turn(claude, "Think about it.")
            assert list_index_ids(compacted)
            assert provider.exchanges[-1].prompt_tokens < tokens_before - 30_000
            assert REMOVED_LINES[10] not in json.dumps(compacted)

            totals = wait_for_totals(home, len(provider.exchanges))
            assert totals.cache_read == sum(exchange.cached_tokens for exchange in provider.exchanges)
            new_tokens = sum(exchange.prompt_tokens - exchange.cached_tokens for exchange in provider.exchanges)
            assert totals.cache_write + totals.uncached == new_tokens
            assert totals.cost_usd > 0
            assert (totals.unpriced, totals.failed, totals.subscription_calls) == (0, 0, 0)

            compaction_task.kill_proxy_and_wait_for_restart(port)
            session.run_turn(claude, "Look at the first file.", generate_expand_and_reread())
            compaction_task.assert_expand_results(*expand_results)
            assert_read_from_cache(provider)
    first_read, second_read = reads
    assert all(line in first_read for line in task.LINES[1:])
    assert "[squeezr: " in second_read
    assert len(second_read) < len(first_read) / 10
    assert not mock_cloud.errors
    stored_bytes = b"".join(path.read_bytes() for path in home.iterdir() if path.is_file())
    assert AWS_VARIABLES["AWS_SECRET_ACCESS_KEY"].encode() not in stored_bytes


@pytest.mark.parametrize(
    ("cloud", "model_id", "base_path"),
    [
        ("bedrock", "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-opus-5-5", ""),
        ("vertex", "claude-sonnet-4-5@20250929", "/v1"),
    ],
    ids=["bedrock", "vertex"],
)
def test_sdk_client_on_cloud(request, home, project_directory, cloud, model_id, base_path):
    if run_in_loopback_namespace(request):
        return
    model = Model(lambda _: [make_text_block(task.FINAL_RESPONSE)], thinking=False)
    mock_cloud = MockCloud(cloud, model.handle_request, TOKENS.get(cloud, ""))
    (project_directory / "requests.json").write_text(json.dumps(build_reread_conversation()))
    with Upstream(mock_cloud.handle_request) as upstream:
        variables = {f"ANTHROPIC_{cloud.upper()}_BASE_URL": upstream.url + base_path, "AWS_SESSION_TOKEN": "dummy"}
        environment = build_clean_environment(home, **variables, **AWS_VARIABLES, **NO_METADATA_VARIABLES)
        result = task.run_client([sys.executable, "-c", SDK_PROGRAM, cloud, model_id], project_directory, environment)
    assert result.stdout.splitlines() == [task.FINAL_RESPONSE] * 2
    assert not mock_cloud.errors
    assert "[squeezr: " in get_result_texts(model.requests[-1])[1]
    totals = wait_for_totals(home, 2)
    assert (totals.output, totals.unpriced) == (40, 0)
