import json
import re
from itertools import product

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from squeezr_addons.compression import text_scan
from squeezr_addons.compression.lossy import query_selection
from squeezr_addons.compression.lossy.query_selection import JsonChunks, extract_query
from squeezr_addons.conversation import expand
from tests.support.ai import ScriptedBackend
from tests.support.chat import extract_original_id
from tests.support.gateway import GatewayClient, get_response_text, make_scripted_server
from tests.support.upstream import MockResponse

ROWS = [{"id": index, "note": f"parcel sent from depot {index % 13} on route {index * 7}"} for index in range(700)]
ROWS[412]["note"] = "parcel left with a neighbour"
ROW_SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "note": {"type": "string"}},
    "required": ["id"],
}
OPEN_SCHEMA = {"type": "object", "properties": {"rows": {"type": "array", "items": ROW_SCHEMA}}, "required": ["rows"]}
SCHEMAS = {
    "anything": {"type": "object"},
    "typed": OPEN_SCHEMA,
    "closed": OPEN_SCHEMA | {"additionalProperties": False},
    "fixed": {"type": "object", "properties": {"rows": {"minItems": 700}}},
    "remote": {"$ref": "http://schema.invalid/rows"},
}
SOURCE = "".join(f"def step_{index}(value):\r\n    return value + {index}  \r\n\r\n" for index in range(2000))
LOG_LINES = [
    f"2027-01-02 10:{index // 60:02}:{index % 60:02} INFO order {7000 + index} packed in {index % 9} ms"
    for index in range(900)
]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    tools = [{"name": name, "inputSchema": {}, "outputSchema": schema} for name, schema in SCHEMAS.items()]
    (directory / "tools.json").write_text(json.dumps(tools))
    client = GatewayClient(directory / "home", make_scripted_server(TOOLS=str(directory / "tools.json")))
    yield client
    client.close()


def relay_result(gateway, text, tool="do", structured=None, **arguments):
    result = {"content": [{"type": "text", "text": text}]} | ({"structuredContent": structured} if structured else {})
    return gateway.call_tool(tool, response=result, **arguments)


def expand_original(gateway, rewrite, **options):
    return expand.select_original_lines(gateway.services.store.originals, extract_original_id(rewrite), **options)


def test_tier_depends_on_the_token_count(gateway):
    small = json.dumps(ROWS[:25], indent=2)
    medium = json.dumps(ROWS[:50], indent=2)
    assert text_scan.count_tokens(small) < 1000 < text_scan.count_tokens(medium) < 2000
    assert get_response_text(relay_result(gateway, small, query="depot")) == small
    pruned = get_response_text(relay_result(gateway, medium, query="depot"))
    assert len(pruned) < len(medium) * 0.8
    assert all(row["note"] in pruned for row in ROWS[:50])


def test_omitted_range_expands_when_rows_start_with_ids(gateway):
    rows = ["id\tnote", *(f"{5000 + row['id']}\t{row['note']}, as the driver reported" for row in ROWS)]
    rewrite = get_response_text(relay_result(gateway, "\n".join(rows), query="neighbours"))
    omitted_ranges = [
        expand_original(gateway, rewrite, lines=lines) for lines in re.findall(r"lines (\d+-\d+) omitted", rewrite)
    ]
    visible_lines = [line for line in rewrite.splitlines() if not line.startswith("[squeezr")]
    assert omitted_ranges
    assert sorted(visible_lines + "\n".join(omitted_ranges).split("\n")) == sorted(rows)


def test_json_stays_valid_and_ordered_with_omissions_marked(gateway):
    text = json.dumps({"total": 700, "rows": ROWS}, indent=2).replace('"id": 412', '"id": 412.10')
    rewrite = get_response_text(relay_result(gateway, text, query="neighbours"))
    assert text_scan.count_tokens(rewrite) < 1700
    assert '{"id":412.10,"note":"parcel left with a neighbour"}' in rewrite
    row_indexes = []
    for row in json.loads(rewrite)["rows"]:
        marker_match = isinstance(row, str) and re.match(r"\[squeezr: items (\d+)-(\d+) of 700 omitted", row)
        row_indexes += range(int(marker_match[1]) - 1, int(marker_match[2])) if marker_match else [int(row["id"])]
    assert row_indexes == list(range(700))
    assert json.loads(rewrite)["total"] == 700
    assert expand_original(gateway, rewrite) == text


def test_log_keeps_the_matching_line_and_failures(gateway):
    lines = [*LOG_LINES[:200], "2027-01-02 10:03:20 ERROR disk quota reached", *LOG_LINES[200:]]
    rewrite = get_response_text(relay_result(gateway, "\n".join(lines), query="order 7654"))
    assert LOG_LINES[654] in rewrite
    assert lines[200] in rewrite
    assert text_scan.count_tokens(rewrite) < 1700
    restored = re.sub(
        r"\[squeezr: lines ([\d-]+) omitted.*",
        lambda marker_match: expand_original(gateway, marker_match[0], lines=marker_match[1]),
        rewrite,
    )
    assert restored.rstrip("\n") == "\n".join(lines)


@pytest.mark.parametrize("serialize", [json.dumps, "\n".join])
def test_many_failures_do_not_displace_the_match(gateway, serialize):
    lines = [
        *(f"ERROR cannot pack order {index} for the depot, as its box is missing" for index in range(900)),
        "a neighbour",
    ]
    rewrite = get_response_text(relay_result(gateway, serialize(lines), query="neighbour"))
    assert lines[0] in rewrite
    assert lines[-1] in rewrite


def test_html_is_reduced_to_matching_passages(gateway):
    body = "".join(
        f"<h2>Part {index}</h2><p class='x'>{'Plain words about nothing much. ' * 9}</p>" for index in range(200)
    )
    html = f"<html><script>var a</script>{body}<p>Refunds take <b>nine</b> days.</p>{body}</html>"
    rewrite = get_response_text(
        relay_result(gateway, html, url="https://example.com/", prompt="how long does a refund take")
    )
    assert "Refunds take **nine** days." in rewrite
    assert text_scan.count_tokens(rewrite) < 1700
    assert expand_original(gateway, rewrite.split("\n")[0]) == html
    assert expand_original(gateway, rewrite).count("## Part") == 400


@pytest.mark.parametrize(
    "arguments",
    [
        {"path": "steps.py"},
        {"command": "sed -n 1,9999p steps.py"},
        {"url": "https://example.test/steps.py?at=1"},
        {"symbol": "step"},
    ],
)
def test_file_content_is_paginated_and_never_sampled(gateway, arguments):
    response = relay_result(gateway, SOURCE, "anything", {"content": SOURCE}, query="step_1500", **arguments)
    rewrite = get_response_text(response)
    visible_text, omitted_lines = re.fullmatch(
        r"(.*)\[squeezr: lines ([\d-]+) omitted; id \d+\]\n", rewrite, re.DOTALL
    ).groups()
    assert visible_text + expand_original(gateway, rewrite, lines=omitted_lines) + "\n" == SOURCE
    assert 7000 < text_scan.count_tokens(rewrite) <= 8000
    assert response["result"]["structuredContent"] == {"content": rewrite}


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (json.dumps(ROWS[:150], indent=1), {"bucket": "b", "key": "conf/rows.json"}),
        ("<html><body>" + "<p class='a'>some words</p>\n" * 400, {"name": "index.html"}),
        (json.dumps([{"name": "steps", "content": SOURCE[:12_000]}]), {"query": "step_15"}),
    ],
    ids=["json", "html", "code in json"],
)
def test_file_is_detected_by_name_or_content(gateway, text, arguments):
    assert get_response_text(relay_result(gateway, text, **arguments)) == text


@pytest.mark.parametrize("serialize", [json.dumps, "\n".join])
@pytest.mark.parametrize("query", ["are we short of disk space", "which order was late"])
def test_weak_match_drops_only_repeats_and_adds_a_warning(gateway, serialize, query):
    text = serialize([*LOG_LINES[:700], "the volume is nearly full", *LOG_LINES[700:]])
    rewrite = get_response_text(relay_result(gateway, text, query=query))
    assert "the volume is nearly full" in rewrite
    assert rewrite.count("nothing matches the query well") == 1
    assert text_scan.count_tokens(rewrite) < 1700
    assert expand_original(gateway, rewrite) == text
    assert "nothing matches" not in get_response_text(relay_result(gateway, text, query="order 7001"))


def test_weak_match_among_distinct_items_fills_the_page_and_stays_valid(gateway):
    rows = [
        {"id": index, "note": "about " + "".join(word)} for index, word in enumerate(product("bcdfghjklm", repeat=3))
    ]
    response = relay_result(gateway, json.dumps({"rows": rows}), "closed", {"rows": rows}, query="something else")
    structured = response["result"]["structuredContent"]
    rewrite = get_response_text(response)
    jsonschema.validate(structured, SCHEMAS["closed"])
    assert json.loads(rewrite) == structured
    assert "nothing matches the query well" in rewrite
    assert 6000 < text_scan.count_tokens(rewrite) <= 8000


def test_long_line_and_embedded_resource_are_paginated(gateway):
    assert (
        text_scan.count_tokens(get_response_text(relay_result(gateway, "漢字 \ud800 " * 20_000, path="a.txt"))) <= 8000
    )
    blocks = [{"type": "image", "data": "A" * 9000}, {"type": "resource", "resource": {"uri": "a:b", "text": SOURCE}}]
    image, resource_block = gateway.call_tool("do", response={"content": blocks})["result"]["content"]
    assert image == blocks[0]
    assert SOURCE.startswith(resource_block["resource"]["text"].partition("[squeezr: lines")[0])
    assert len(resource_block["resource"]["text"]) < len(SOURCE)


@pytest.mark.parametrize("tool", ["anything", "typed", "closed"])
@pytest.mark.parametrize("query", ["neighbour", ""])
def test_structured_content_stays_valid_marked_and_equal_to_the_text(gateway, tool, query):
    response = relay_result(gateway, json.dumps({"rows": ROWS}, indent=2), tool, {"rows": ROWS}, query=query)
    structured = response["result"]["structuredContent"]
    rewrite = get_response_text(response)
    jsonschema.validate(structured, SCHEMAS[tool])
    assert json.loads(rewrite) == structured
    assert text_scan.count_tokens(rewrite) <= (1700 if query else 8000)
    assert not query or "left with a neighbour" in rewrite
    assert json.loads(expand_original(gateway, rewrite)) == {"rows": ROWS}


@pytest.mark.parametrize("tool", ["fixed", "remote"])
def test_result_is_unchanged_if_its_schema_allows_no_omission(gateway, tool):
    text = json.dumps({"rows": ROWS})
    response = relay_result(gateway, text, tool, {"rows": ROWS}, query="neighbour")
    assert (get_response_text(response), response["result"]["structuredContent"]) == (text, {"rows": ROWS})


def test_bypass_lossless_mode_and_store_failure_omit_nothing(open_gateway):
    gateway = open_gateway()
    text = "\n".join(LOG_LINES)
    gateway.services.store.overrides.update_overrides(bypass=True)
    assert get_response_text(relay_result(gateway, text, query="order 7001")) == text
    gateway.services.store.overrides.update_overrides(bypass=False, mode="lossless")
    assert get_response_text(relay_result(gateway, text, query="order 7001")) == text
    gateway.services.store.overrides.update_overrides(mode=None)
    assert get_response_text(relay_result(gateway, text, query="order 7001")) != text
    gateway.services.store.database.execute_statement("DROP TABLE originals")
    assert get_response_text(relay_result(gateway, text, query="order 7001")) == text


def test_launch_mode_overrides_the_stored_mode_and_lossless_never_paginates(open_gateway, monkeypatch):
    monkeypatch.setenv("SQUEEZR_MODE", "lossless")
    gateway = open_gateway()
    gateway.services.store.overrides.update_overrides(mode="normal")
    rewrite = get_response_text(relay_result(gateway, json.dumps(ROWS), query="neighbour"))
    assert all(row["note"] in rewrite for row in ROWS)
    assert get_response_text(relay_result(gateway, SOURCE, path="steps.py")) == SOURCE
    response = relay_result(gateway, json.dumps({"rows": ROWS}), "anything", {"rows": ROWS})
    assert response["result"]["structuredContent"] == {"rows": ROWS}


@pytest.mark.parametrize("key", ["sql", "query"])
def test_rows_of_a_sql_query_are_not_sampled(gateway, key):
    text = json.dumps(ROWS[:300])
    assert len(text) > 12_000
    rewrite = get_response_text(relay_result(gateway, text, **{key: "SELECT * FROM orders ORDER BY id LIMIT 300"}))
    assert all(row["note"] in rewrite for row in ROWS[:300])


def test_result_below_the_sampling_limit_keeps_every_line(gateway):
    text = "\n".join(LOG_LINES[:200])
    assert text_scan.count_tokens(text) > 2000
    assert get_response_text(relay_result(gateway, text, query="order 7001")) == text


def test_selection_keeps_whole_records(gateway):
    records = [
        f"-[ RECORD {index} ]----\nemail | user{index}@example.com\nteam  | depot {index % 13}\n"
        f"plan  | yearly, paid in advance\nrole  | {'admin' if index == 250 else 'member'}\n"
        for index in range(400)
    ]
    rewrite = get_response_text(relay_result(gateway, "".join(records), query="admin"))
    assert records[250] in rewrite
    assert "omitted" in rewrite


@pytest.mark.parametrize("is_structured", [False, True])
def test_result_with_a_credential_is_unchanged(gateway, is_structured):
    text = "\n".join([*LOG_LINES, "sk-" + "aB3dE6gH9jK2mN5pQ8sT1vW4"])
    structured = {"lines": [text, "end"]} if is_structured else None
    response = relay_result(
        gateway, "see the data" if is_structured else text, structured=structured, query="order 7001"
    )
    assert "[squeezr: " not in json.dumps(response)


def test_ai_model_compresses_passages_and_its_failure_is_harmless(open_gateway):
    text = "\n".join(
        f"The packer of order {index} chose a {'small' if index % 3 else 'large'} box and sealed it"
        for index in range(900)
    )
    with ScriptedBackend() as backend:
        backend.set_responses("[3]")
        gateway = open_gateway(summarise=True, summary_url=backend.url, summary_model="small")
        rewrite = get_response_text(relay_result(gateway, text, query="order 654"))
        assert "a model passed over them" in rewrite
        assert expand_original(gateway, rewrite.split("\n")[0]) == text
        assert get_response_text(relay_result(gateway, SOURCE, path="steps.py")).startswith(SOURCE[:9000])
        backend.set_responses(MockResponse(b"{}", 500))
        fallback_rewrite = get_response_text(relay_result(gateway, text, query="order 321"))
    assert "order 321 " in fallback_rewrite
    assert len(rewrite) * 2 < len(fallback_rewrite) < len(text) / 5


def test_query_is_extracted_only_from_search_arguments():
    assert extract_query({"owner": "acme", "url": "https://a.test/b c d", "query": "SELECT a FROM b", "n": 5}) == ""
    assert extract_query({"q": "refund", "why": "find the return policy", "filter": {"keywords": ["a"]}}) == (
        "refund find the return policy a"
    )


@given(st.lists(st.sampled_from(["\n", "\r\n", " ", "word", "x" * 700])).map("".join))
def test_chunks_concatenate_to_the_text(text):
    assert "".join(query_selection.split_into_chunks(text)) == text


@given(
    st.recursive(
        st.none() | st.integers() | st.sampled_from(["a", "é\n" * 300, "word " * 400]),
        lambda children: st.lists(children) | st.dictionaries(st.text(max_size=2), children),
        max_leaves=30,
    ),
    st.randoms(),
)
def test_any_json_chunk_selection_is_valid_json_with_omissions_marked(value, random):
    document = JsonChunks(json.dumps(value).encode(), "1")
    for rewrite in document.iter_candidates({index for index in range(len(document.chunks)) if random.random() < 0.5}):
        assert json.loads(rewrite) == value or b"[squeezr: " in rewrite
