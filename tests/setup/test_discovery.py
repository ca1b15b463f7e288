import json

from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.store.store import Store
from tests.support.caller import RetryingClient, request_next_read
from tests.support.proxy import wait_until


def test_discover_reports_traffic_and_skip_reason(proxy, model):
    model.script = request_next_read
    client = RetryingClient(proxy.url, "task")
    proxy.run_cli("bypass", "--on")
    client.run_step()
    client.run_step()
    wait_until(lambda: len(UsageStatistics(Store(proxy.home)).list_recent_records()) == 2)
    rows = {row["tool"]: row for row in json.loads(proxy.run_cli("discover", "--json").stdout)}
    claude = rows["Claude Code"]
    assert claude["requests"] == 2
    assert claude["tokens_saved"] == 0
    assert claude["most_often_left_alone"] == "bypass"
    assert rows["Codex"]["requests"] == 0
    assert rows["Codex"]["last_seen"] is None
