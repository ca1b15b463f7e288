"""The lossy rules that depend only on the format of a text."""

import base64
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.compression.lossy.pipeline import compress_lossy
from squeezr_addons.compression.text_scan import extract_terms
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.config.schema import CompressionSettings, Settings
from tests.support.reader import parse_tabulated_json

BASE64_DATA = base64.b64encode(random.Random(1).randbytes(3000)).decode()
TRACE = ["Traceback (most recent call last):", '  File "app/db.py", line 12, in connect', "    raise OSError(1)"]


def compress_text(text, query="", **context_fields):
    """Return the rewrite of a report in the aggressive mode, with a sampling limit of 1,500 characters, or None."""
    context = RuleContext("7", query_terms=frozenset(extract_terms(query)), **{"threshold": 500} | context_fields)
    result = compress_lossy(
        text, classify_call("report", {}), context, Settings(CompressionSettings(mode="aggressive"))
    )
    return result.text if result else None


def make_request_log(count=200):
    return [
        f"2027-01-02 10:{n // 60:02}:{n % 60:02} INFO served /items status=200 in {20 + n % 30} ms"
        for n in range(count)
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_log_is_collapsed_with_count_and_range(newline):
    lines = make_request_log()
    assert compress_text(newline.join([*lines, ""])).split("\n")[:3] == [
        lines[0] + newline[:-1],
        "[squeezr: 198 lines omitted (2-199), repeating shown messages with other times and numbers,"
        " 2027-01-02 10:00:01 to 2027-01-02 10:03:18; id 7]",
        lines[-1] + newline[:-1],
    ]


def make_payment_log(unusual_line, interval, count=200):
    texts = (unusual_line if n % interval == 3 else "INFO payment {} answered 200" for n in range(count))
    return [f"2027-01-02 10:{n // 60:02}:{n % 60:02} {text.format(n)}" for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    "unusual_line",
    [
        "WARNING payment {} failed: timeout",
        "Error processing payment {}",
        "ОШИБКА платёж {} отклонён",
        "maksu {} on hylätty",
        "INFO payment {} answered 503",
    ],
)
def test_few_unusual_lines_are_all_kept(unusual_line):
    lines = make_payment_log(unusual_line, 28)
    output_lines = compress_text("\n".join(lines)).split("\n")
    assert set(lines[3::28]) < set(output_lines)
    assert len(output_lines) < 40


@pytest.mark.parametrize(
    ("unusual_line", "interval", "label"),
    [
        ("WARNING payment {} failed: timeout", 4, "failed: timeout"),
        ("maksu {} on hylätty", 20, "on hylätty"),
        ("INFO payment {} answered 503", 5, "503"),
        ("INFO payment {} declined", 4, "declined"),
    ],
)
def test_markers_count_frequent_unusual_lines(unusual_line, interval, label):
    lines = make_payment_log(unusual_line, interval, 1000)
    rewrite = compress_text("\n".join(lines))
    omitted = sum_label_counts(rewrite, label)
    assert omitted
    assert omitted + len(set(lines[3::interval]) & set(rewrite.split("\n"))) == len(lines[3::interval])


def sum_label_counts(rewrite, label):
    return sum(map(int, re.findall(rf"(\d+) with `{re.escape(label)}`", rewrite)))


def test_long_template_is_labeled_by_its_distinguishing_word():
    logger = "INFO com.example.billing.payments.gateway.Client in component payments says"
    rewrite = compress_text(
        "\n".join(f"10:00:{n % 60:02} {logger} {'bounced' if n % 13 == 3 else 'taken'}" for n in range(390))
    )
    assert sum_label_counts(rewrite, "bounced") == 28


@pytest.mark.parametrize(("interval", "is_kept"), [(70, True), (5, False)])
def test_status_code_without_majority_is_kept_or_counted(interval, is_kept):
    codes = [503 if n % interval == 3 else (200, 304, 204)[n % 3] for n in range(400)]
    rewrite = compress_text(
        "\n".join(f"10:00:{n % 60:02} INFO served /items status={code}" for n, code in enumerate(codes))
    )
    assert rewrite.count("status=503") + sum_label_counts(rewrite, "503") == codes.count(503)
    assert (rewrite.count("status=503") == codes.count(503)) == is_kept


@pytest.mark.parametrize(
    ("majority_fields", "minority_fields", "label"),
    [
        ({"ok": True}, {"ok": False}, "ok=false"),
        ({}, {"reason": "no route"}, "reason"),
        ({"error": None}, {"error": {"code": 7}}, "error={…}"),
        ({"messages": []}, {"messages": [{"rule": "no-undef"}]}, "messages=[…]"),
    ],
)
def test_markers_count_frequent_minority_items(majority_fields, minority_fields, label):
    rows = [
        {"id": n, "name": f"nightly job {n}", **(minority_fields if 100 <= n < 180 else majority_fields)}
        for n in range(400)
    ]
    assert 78 <= sum_label_counts(compress_text(json.dumps(rows)), label) <= 80


@pytest.mark.parametrize(
    "make_item",
    [
        lambda name, state: [name, state],
        lambda name, state: {"name": name, "containers": [{"state": "running"}, {"state": state}]},
    ],
)
def test_item_with_rare_value_in_nested_array_is_kept(make_item):
    rewrite = compress_text(
        json.dumps([make_item(f"pod {n}", "evicted" if n == 250 else "running") for n in range(400)])
    )
    assert '"pod 250"' in rewrite
    assert "evicted" in rewrite
    assert "omitted" in rewrite


@pytest.mark.parametrize("changed", ["    total = [-old-]{+new+}", "    total = oldnew"])
@pytest.mark.parametrize("path", ["app.py", "package-lock.json"])
def test_word_diff_is_not_treated_as_context(changed, path):
    context = [f"    value_{n} = compute_something(argument_{n})" for n in range(40)]
    header = [f"--- a/{path}", f"+++ b/{path}", "@@ -1,82 +1,82 @@", "- an item" if "[-" in changed else ""]
    assert compress_text("\n".join([*header, *context, changed, *context])) is None


def test_frequent_failed_items_are_kept():
    rows = [{"id": n, "name": f"nightly job {n}", "state": "done" if n % 5 else "failed"} for n in range(300)]
    rewrite = compress_text(json.dumps(rows))
    assert rewrite.count('"failed"') == 60
    assert rewrite.count('"done"') < 240


@pytest.mark.parametrize(
    "rare_line",
    [
        "2027-01-02 10:01:40 DEBUG cache was rebuilt",
        "2027-01-02 10:01:40 INFO served /items status=503 in 21 ms",
        "2027-01-02 10:01:40 INFO served /items status=200 in 9500 ms",
        "2027-01-02 10:01:40 ИНФО соединение закрыто",
        "\n".join(TRACE),
    ],
)
def test_rare_line_is_kept_at_any_log_level(rare_line):
    lines = make_request_log()
    rewrite = compress_text("\n".join([*lines[:100], rare_line, *lines[100:]]))
    assert f"\n{rare_line}\n" in rewrite
    assert rewrite.count("\n") < 12


def test_failures_collapse_only_if_messages_are_identical():
    identical_lines = [f"10:00:{n:02} ERROR the upstream server refused the connection" for n in range(50)]
    assert compress_text("\n".join(identical_lines)).count("ERROR") <= 3
    assert (
        compress_text("\n".join(f"10:00:{n:02} ERROR order {n + 100} has no customer on record" for n in range(50)))
        is None
    )


def test_numeric_data_is_not_collapsed():
    assert "shown messages" not in compress_text("\n".join(f"{n} | {n * n} | {n * 3.5}" for n in range(300)))
    assert compress_text("\n".join(f"src/app.py:{n}:1: line too long for the limit" for n in range(100))) is None


def make_rows(count=200):
    return [{"id": n, "name": f"job-{n:03}", "state": "done", "ms": 100 + n % 40, "note": None} for n in range(count)]


@pytest.mark.parametrize(
    "outlier_fields", [{"state": "stuck"}, {"ms": 90_000}, {"retry": True}, {"note": "moved"}, {"ms": "n/a"}]
)
def test_long_array_keeps_outliers_and_reports_item_count(outlier_fields):
    items = make_rows()
    items[120] |= outlier_fields
    rewrite = compress_text(json.dumps(items, indent=2))
    kept_items = parse_tabulated_json(
        rewrite.removeprefix(rewrite.partition("\n")[0]) if rewrite.startswith("[squeezr") else rewrite
    )
    assert (
        outlier_fields.items() <= next(row for row in kept_items if isinstance(row, dict) and row["id"] == 120).items()
    )
    range_matches = [re.search(r"items (\d+)-(\d+) of 200 omitted", row) for row in kept_items if isinstance(row, str)]
    assert (
        len(kept_items) - len(range_matches) + sum(int(match[2]) - int(match[1]) + 1 for match in range_matches) == 200
    )
    assert 4 * len(kept_items) < 200


def test_long_array_keeps_items_matching_query():
    items = make_rows()
    items[77]["name"] = "nightly-backup"
    assert "nightly-backup" in compress_text(json.dumps(items), "why is the backup slow")


def test_sampled_json_keeps_nulls_nesting_and_number_spelling():
    fields = '"price":1.50,"big":12345678901234567890123,"empty":"","unused":null,"a":{"b":{"c":false}}'
    rewrite = compress_text(f'{{{fields},"rows":{json.dumps(make_rows())}}}')
    assert rewrite.startswith(f"{{{fields},")
    assert '"note":null' in rewrite
    assert "of 200 omitted" in rewrite


def test_html_is_converted_to_markdown():
    page = (
        f"<!DOCTYPE html><html><head><style>{'a{color:red}' * 200}</style></head><body><h1>Retry_policy</h1>"
        f"<script>track()</script><p>{'Calls are retried. ' * 8}<a href='https://example.com/x'>More</a></p></body></html>"
    )
    rewrite = compress_text(page)
    assert "\n# Retry_policy\n" in rewrite
    assert "[More](https://example.com/x)" in rewrite
    assert "color" not in rewrite
    assert "track" not in rewrite


def test_snapshot_keeps_interactive_elements():
    card_template = (
        '- generic [ref=a{0}]:\n  - generic [ref=b{0}]:\n    - heading "Item {0}" [ref=c{0}]\n'
        '    - button "Buy" [ref=d{0}] [cursor=pointer]:\n      - img [ref=e{0}]\n    - img [ref=f{0}] [cursor=pointer]'
    )
    rewrite = compress_text("\n".join(card_template.format(n) for n in range(12))).split("\n")
    assert rewrite[1:5] == [
        "- group:",
        ' - heading "Item 0" [ref=c0]',
        ' - button "Buy" [ref=d0]:',
        " - img [ref=f0] [cursor=pointer]",
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"logo: data:image/png;base64,{BASE64_DATA}",
        json.dumps({"logo": BASE64_DATA}),
        "\n".join(re.findall(".{1,76}", BASE64_DATA)),
    ],
)
def test_base64_marker_gives_size(text):
    rewrite = compress_text(text)
    assert re.search(r"\[squeezr: \d{4} more characters of base64 omitted; id 7\]", rewrite)
    assert len(rewrite) < 250


def test_binary_data_is_replaced_by_marker():
    data = random.Random(2).randbytes(4000).replace(b"\n", b"").decode("utf-8", "replace")
    assert re.fullmatch(
        r"saved\n\[squeezr: \d+ characters of binary data omitted; id 7\]", compress_text(f"saved\n{data}")
    )


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(["-----BEGIN PRIVATE KEY-----", *re.findall(".{1,64}", BASE64_DATA), "-----END PRIVATE KEY-----"]),
        f"client-key-data: {BASE64_DATA}",
        "\n".join(["ALTER TABLE users ADD COLUMN age int;", *make_request_log()]),
        "\n".join(["[squeezr: 3 lines omitted; id 1]", *make_request_log()]),
        json.dumps(make_rows())[:-40],
        '{"a": null, "a": 1, "text": "' + "word " * 400 + '"}',
        "[" * 5000 + "]" * 5000,
        "\n".join(make_request_log(10)),
    ],
    ids=["key", "named key", "migration", "our marker", "cut JSON", "repeated key", "deep JSON", "short"],
)
def test_ineligible_text_is_not_compressed(text):
    assert compress_text(text) is None


@given(
    st.lists(
        st.sampled_from([*make_request_log(8), *TRACE, "", "ValueError: bad", "完了しました"]),
        min_size=40,
        max_size=120,
    )
)
def test_omitted_ranges_and_kept_lines_reconstruct_original(lines):
    restored = []
    for line in (compress_text("\n".join(lines), threshold=100) or "\n".join(lines)).split("\n"):
        if match := re.match(r"\[squeezr: (\d+) lines? omitted \((\d+)-(\d+)\)", line):
            omitted = lines[int(match[2]) - 1 : int(match[3])]
            assert len(omitted) == int(match[1])
            assert not set(TRACE[:2]) & set(omitted)
            restored += omitted
        elif not line.startswith("[squeezr: "):
            restored.append(line)
    assert len(restored) == len(lines)
    assert all(map(str.endswith, lines, restored))
