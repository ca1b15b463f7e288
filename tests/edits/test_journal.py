import codecs
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squeezr_addons.edits import formats
from squeezr_addons.edits.journal import Journal
from squeezr_addons.edits.operations import AddItem, AddTextBlock, CreateFile, SetKey, read_settings

JSONC_TEXT = """\
// mine
{
\t"model": "opus", // "quoted" and a comma,
\t"env": { "URL": "https://gateway.example//a/*b" },
\t/* a block */
\t"allow": [
\t\t"Bash(ls:*)", // trailing comma
\t],
\t"größe": 1.50 // last
}
"""
TOML_TEXT = '# mine\nmodel = "o3"  # why\n\n# servers\n[servers.other]\ncommand = "x"\n'
ENCODERS = {
    "plain": str.encode,
    "BOM and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def build_edits(path):
    name = str(path)
    return {
        ".json": [
            SetKey(name, ("env", "URL"), "http://127.0.0.1:1"),
            AddItem(name, ("allow",), "ours"),
            SetKey(name, ("servers", "squeezr"), {"command": "squeezr", "args": ["mcp"]}, "squeezr"),
        ],
        ".toml": [
            SetKey(name, ("url",), "x"),
            SetKey(name, ("servers", "squeezr"), {"command": "s", "env": {"A": "b"}}),
        ],
        ".sh": [AddTextBlock(name, "squeezr", ("export A=1",))],
    }[path.suffix]


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", JSONC_TEXT),
        ("a.json", "{ }\n"),
        ("a.json", "// none\n"),
        ("a.json", ""),
        ("a.toml", TOML_TEXT),
        ("a.sh", "a\n"),
    ],
)
def test_undo_restores_original_bytes(home, tmp_path, name, text, encode):
    path = tmp_path / name
    original = encode(text)
    path.write_bytes(original)
    for _ in range(2):
        journal = Journal(home)
        journal.sync_edits("setup", build_edits(path))
    assert journal.errors == []
    assert journal.list_pending_edits(build_edits(path)) == []
    edited = path.read_bytes()
    assert edited.startswith(codecs.BOM_UTF8) == original.startswith(codecs.BOM_UTF8)
    if 0 < original.count(b"\r\n") == original.count(b"\n"):
        assert edited.count(b"\r\n") == edited.count(b"\n")
    Journal(home).undo_edits()
    assert path.read_bytes() == original


@pytest.mark.parametrize(
    ("name", "text", "old", "new"),
    [("a.json", JSONC_TEXT, "opus", "haiku"), ("a.toml", TOML_TEXT, "o3", "o4"), ("a.sh", "one\n", "one", "two")],
)
def test_undo_keeps_unrelated_user_changes(home, tmp_path, name, text, old, new):
    path = tmp_path / name
    path.write_text(text)
    Journal(home).sync_edits("setup", build_edits(path))
    path.write_text(path.read_text().replace(old, new))
    Journal(home).undo_edits()
    assert path.read_text() == text.replace(old, new)


def test_undo_keeps_value_replaced_by_user_and_removes_value_extended_by_client(home, tmp_path):
    path = tmp_path / "a.json"
    Journal(home).sync_edits("setup", build_edits(path))
    settings = read_settings(path)
    settings["env"]["URL"] = "https://new.example"
    settings["servers"]["squeezr"]["timeout"] = 60
    path.write_text(json.dumps(settings))
    Journal(home).undo_edits()
    assert read_settings(path) == {"env": {"URL": "https://new.example"}}


def test_edit_preserves_symlink_and_permissions(home, tmp_path):
    target = tmp_path / "dotfiles.json"
    target.write_text(JSONC_TEXT)
    target.chmod(0o640)
    link = tmp_path / "a.json"
    link.symlink_to(target)
    Journal(home).sync_edits("setup", build_edits(link))
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640
    assert read_settings(target)["allow"] == ["Bash(ls:*)", "ours"]


@pytest.mark.parametrize("data", [b'{"a": ', b"[]", "{}".encode("utf-16"), b'{"env": 3, "allow": {}, "servers": []}'])
def test_invalid_file_is_reported_and_not_modified(home, tmp_path, data):
    path = tmp_path / "a.json"
    path.write_bytes(data)
    journal = Journal(home)
    journal.sync_edits("setup", build_edits(path))
    assert path.read_bytes() == data
    assert str(path) in journal.errors[0]


def test_shared_edit_and_created_directories_remain_until_last_owner_is_removed(home, tmp_path):
    path = tmp_path / "new" / "deeper" / "a.json"
    first, shared, last = build_edits(path)
    Journal(home).sync_edits("setup", [first, shared])
    Journal(home).sync_edits("init", [shared, last, CreateFile(str(path.with_name("rules.md")), "Rules\n")])
    Journal(home).undo_edits("setup".__eq__)
    assert read_settings(path).keys() == {"allow", "servers"}
    Journal(home).undo_edits()
    assert not (tmp_path / "new").exists()


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('a/*",}\\\n', max_size=4),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text("ab/", max_size=2), children, max_size=3),
    max_leaves=8,
)


@given(
    st.dictionaries(st.text("ab/", max_size=2), JSON_VALUES, max_size=4),
    JSON_VALUES,
    st.sampled_from([None, 0, 4]),
    st.booleans(),
)
def test_jsonc_edit_changes_one_key_and_keeps_comments(settings, value, indent, has_comments):
    text = json.dumps(settings, indent=indent).replace("\n", " // note\n" if has_comments else "\n")
    for key in [*settings, "new"]:
        edited = formats.set_jsonc_value(text, [key], value)
        assert formats.parse_jsonc(edited) == settings | {key: value}
        assert formats.parse_jsonc(formats.delete_jsonc_value(edited, [key])) == {
            other_key: other_value for other_key, other_value in settings.items() if other_key != key
        }
    assert formats.delete_jsonc_value(formats.set_jsonc_value(text, ["new"], value), ["new"]) == text


def test_concurrent_journals_lose_no_edits(tmp_path):
    path = tmp_path / "settings.json"
    path.write_text(JSONC_TEXT)
    journals = {f"tool{index}": Journal(tmp_path / "home") for index in range(8)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: journals[name].sync_edits(name, [SetKey(str(path), (name,), 1)]), journals))
    assert journals.keys() <= read_settings(path).keys()
    Journal(tmp_path / "home").undo_edits()
    assert path.read_text() == JSONC_TEXT
