import pytest

from squeezr_addons.compression import text_scan, validation

MARKER = "[squeezr: 1 line omitted; id 1]"
DIFF = "diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1,2 +1,2 @@\n same\n-old\n+new"


@pytest.mark.parametrize(
    ("original", "removed", "kind"),
    [
        ("ok\nerror[E0308]: mismatched types", "error[E0308]: mismatched types", "an error line"),
        ("ok\nsrc/a.c:3:1: error: bad", "src/a.c:3:1", "a path, URL or code"),
        ("GET https://example.com/items FAILED", "https://example.com/items", "a path, URL or code"),
        ("ok\n3 passed in 0.1s", "3 passed", "a total"),
        ("    at run (src/a.js:3:9)\nend", "at run", "a trace"),
        ("API_TOKEN=q8Zr4LmN0xTb7YcV2dKs\nend", "q8Zr4L", "a key"),
        (DIFF, "@@ -1,2 +1,2 @@", "a hunk header"),
        (DIFF, "-old", "a changed line"),
        (DIFF, "a.py", "a changed file"),
    ],
)
def test_removing_protected_text_is_a_violation(original, removed, kind):
    assert validation.find_violation(original, f"{original}\n{MARKER}") == ""
    assert validation.find_violation(original, f"{original.replace(removed, '')}\n{MARKER}").startswith(kind)


def test_unmarked_omission_is_a_violation():
    assert validation.find_violation("a\nb", "a") == "a gap is not marked"


@pytest.mark.parametrize(
    "line", ["test error::tests::parse ... ok", "   Compiling thiserror v2.0.1", "  ✓ throws TypeError: x"]
)
def test_error_word_in_name_is_not_a_failure(line):
    assert not validation.find_failure(line)


@pytest.mark.parametrize(
    ("line", "is_secret"),
    [
        ("url = postgres://app:hunter22@db/app", True),
        ("the value is Zk3Qx9Lm2Vb7Nc4Rt8Yw1Hs6Jd5Gf0PaUeIo", True),
        ("commit 3f786850e387550fdab836ed7e6dc881de23001b", False),
        ("token = read_token_from_environment()", False),
    ],
)
def test_secrets_are_detected_by_pattern_and_entropy(line, is_secret):
    assert validation.has_secret(line) == is_secret


def test_missing_key_tokens_are_listed_in_order():
    text = "See https://example.com/a, and/or src/app.py:12. It gave TS2339 (ENOENT) on 1/2/2027."
    assert validation.find_missing_key_tokens(text, "It gave TS2339.") == [
        "https://example.com/a",
        "src/app.py:12",
        "ENOENT",
    ]


def test_ranking_matches_identifier_parts_and_cjk_text():
    first, second, third = text_scan.score_chunks(
        ["def parseConfig(path)", "the weather", "設定を読み込む"], "the config 設定"
    )
    assert first > 0
    assert second == 0
    assert third > 0


def test_chunks_concatenate_to_original_text():
    text = "A paragraph of some words.\n\n" * 40 + "x" * 500
    chunks = text_scan.split_chunks(text, 100)
    assert "".join(chunks) == text
    assert max(map(len, chunks)) <= 100
    assert chunks[0].endswith("\n\n")
