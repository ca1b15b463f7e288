import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from squeezr_addons.compression import text_scan, validation
from squeezr_addons.compression.text_scan import Keywords, Prefilter
from squeezr_addons.compression.validation import ProtectedLines, get_protected_lines

KEYWORDS_BY_PATTERN = {
    "_FAILURE": validation.FAILURE_KEYWORDS,
    "_FAILURE_IN_CODE": validation.FAILURE_KEYWORDS,
    "_TOTALS": validation.TOTALS_KEYWORDS,
    "_STACK_FRAME": validation.FRAME_KEYWORDS,
    "_TRUNCATION": validation.TRUNCATION_KEYWORDS,
    "_PEM": validation.SECRET_KEYWORDS,
    "_MIGRATION": validation.MIGRATION_KEYWORDS,
}
ALPHABET = string.printable + "✗✘×✖●错误：エラーошибка"
BARE_KEY = string.ascii_letters[10:45] + "7"


@pytest.mark.parametrize("name", KEYWORDS_BY_PATTERN)
@settings(max_examples=120)
@given(st.data())
def test_every_pattern_match_contains_a_keyword(name, data):
    line = data.draw(st.from_regex(getattr(validation, name), alphabet=ALPHABET))
    assert KEYWORDS_BY_PATTERN[name].has_match(line)
    assert Prefilter(line).find_keyword_lines(KEYWORDS_BY_PATTERN[name])


@pytest.mark.parametrize("line", ["PANİC: no", "panıc: no", "ОШИБКА: нет"])
def test_keywords_ignore_case_like_patterns(line):
    assert ProtectedLines(f"ß İ\nok\n{line}").failures == {2: line}


@given(st.lists(st.sampled_from(["", "a Cue", "cue cue", "cu", "e", "İß\ud800", BARE_KEY, f"é {BARE_KEY}", "f" * 40])))
def test_line_indexes_are_correct_across_chunks(lines):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_scan, "CHUNK_SIZE", 45)
        prefilter = Prefilter("\n".join(lines))
        assert prefilter.lines == (lines or [""])
        assert prefilter.find_keyword_lines(Keywords("cue")) == [
            index for index, line in enumerate(lines) if "cue" in line.lower()
        ]
        assert list(prefilter.find_run_lines(*validation.BARE_KEY_RUN)) == [
            index for index, line in enumerate(lines) if BARE_KEY in line
        ]


def test_protected_lines_are_cached_only_while_referenced():
    protected_lines = get_protected_lines("error: no")
    assert protected_lines.failures
    assert get_protected_lines("error: no") is protected_lines
    del protected_lines
    assert "failures" not in vars(get_protected_lines("error: no"))


def test_sample_includes_both_ends_and_has_bounded_size():
    sample = text_scan.sample_evenly(list(range(10_000)), 30)
    assert (sample[0], sample[-1], len(sample)) == (0, 9999, 30)
