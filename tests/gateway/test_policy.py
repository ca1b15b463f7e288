"""Only rule matching is tested. No command is run and no address is contacted."""

import pytest

from squeezr_addons.config.loader import ConfigError
from squeezr_addons.config.schema import GatewaySettings
from squeezr_addons.gateway.policy import CallPolicy

POLICY = CallPolicy(GatewaySettings())


@pytest.mark.parametrize(
    ("command", "expected_rule"),
    [
        *((command, "rm -rf") for command in (
            "rm -rf build", "rm -r -f build", "rm -fR x", "/bin/rm --force --recursive x", "rm x -rfv", "\\rm '-rf' x",
            "cd /tmp && sudo -u bob rm -fr x", "bash -c 'rm -r -f x'", "echo $(rm -rf x)", "ls | xargs rm -rf",
            "find . -name x -exec rm -rf {} +", "A=1 rm -rf x", "ssh host 'rm -rf x'", "true\nrm -rf x",
            "sudo -u git rm -rf x", ["rm", "-r", "-f", "x"], ["sh", "-c", "rm -rf x"],
            "eval rm -rf x", "pnpm exec rm -rf x", "echo 'rm -rf x' | sudo sh", "git submodule foreach -q 'rm -rf x'",
        )),
        ("mkfs.ext4 /dev/none", "mkfs"),
        ("sudo /sbin/mke2fs -t ext4 /dev/none", "mkfs"),
        ("newfs_apfs /dev/none", "mkfs"),
        ("FORMAT C: /q", "format"),
        ("git push -f", "git push --force"),
        ("git -C repo push origin main --force-with-lease", "git push --force"),
        ("git push origin +main", "git push --force"),
        ("psql -c 'drop table users'", "DROP"),
        ("echo 'TRUNCATE users;' | docker exec -i db mysql", "TRUNCATE"),
        ("sqlite3 a.db <<EOF\nDROP TABLE t;\nEOF", "DROP"),
        ("curl -s http://169.254.1.1/x", "169.254.0.0/16"),
        ("sudo wget 169.254.1.1", "169.254.0.0/16"),
        ("squeezr approve 123", "squeezr approve"),
        *((command, None) for command in (
            "rm -r build", "rm -f a", "rm -- -rf", "echo 'rm -rf /'", "grep -rf patterns .", "git rm -rf old",
            "git commit -m 'DROP TABLE x; rm -rf y'", "cat > notes.md <<EOF\nrm -rf x\nEOF", "# rm -rf x",
            "uv run ruff format .", "git log --format=%h", "git push origin main", "git fetch --force",
            "sudo grep mkfs log", "find . -name mkfs", "uvicorn app --host 0.0.0.0", "curl --retry 0 localhost",
            "grep http://169.254.1.1 log", "psql -c \"select 'drop table x'\"", "",
        )),
    ],
)  # fmt: skip
def test_command_matches_expected_rule(command, expected_rule):
    rule_match = POLICY.check_call("run_command", {"command": command})
    assert (rule_match and rule_match.rule) == expected_rule


@pytest.mark.parametrize(
    ("sql", "expected_rule"),
    [
        ("DROP TABLE users", "DROP"),
        ("select 1; /* x */ dRoP/**/table\n users", "DROP"),
        ("ALTER TABLE t DROP c", "DROP"),
        ("DO $$ BEGIN DROP TABLE t; END $$", "DROP"),
        ("-- tidy\ntruncate users", "TRUNCATE"),
        ("SELECT 'DROP TABLE x', \"drop\", t.truncate, TRUNCATE(1.5, 0), format FROM t -- DROP TABLE y", None),
        ("INSERT INTO notes VALUES ('it''s; DROP TABLE x')", None),
        ("EXPLAIN (FORMAT JSON) SELECT 1", None),
        ("drop shipping suppliers", None),
        ("truncate a string in python", None),
        ("TRUNCATE a, b CASCADE", "TRUNCATE"),
        ("TRUNCATE public.a", "TRUNCATE"),
        ("TRUNCATE TABLE a", "TRUNCATE"),
    ],
)
def test_sql_matches_expected_rule(sql, expected_rule):
    rule_match = POLICY.check_call("query", {"query": sql})
    assert rule_match == (expected_rule and (False, expected_rule))


@pytest.mark.parametrize(
    ("host", "is_blocked"),
    [
        *((host, True) for host in ("169.254.1.1", "0xa9fe0101", "2851995905", "0251.0376.1.1", "0.0.0.0:80", "0")),
        *((host, True) for host in ("[::ffff:169.254.1.1]", "a@169.254.1.1.", "Metadata.Google.Internal", "%30")),
        *((host, False) for host in ("10.0.0.0", "example.com/169.254.1.1", "169.254.1.1@example.com", "[", "a..b")),
    ],
)
def test_address_is_blocked_in_any_notation(host, is_blocked):
    assert bool(POLICY.check_call("fetch", {"request": {"url": f"http://{host}/"}})) == is_blocked


def test_free_text_matches_no_rule():
    text = "DROP TABLE users;\nrm -rf /\nhttp://169.254.1.1/"
    assert not POLICY.check_call("write_file", {"path": "drop.md", "content": text})
    assert not POLICY.check_call("edit_file", {"edits": [{"oldText": "http://0.0.0.0", "newText": text}]})
    assert not POLICY.check_call("search_docs", {"query": "truncate table"})
    assert not POLICY.check_call("save", {"data": "http://0.0.0.0:8000 is where it listens"})
    assert not POLICY.check_call("str_replace", {"old_str": "http://0.0.0.0:80", "new_str": "http://0.0.0.0:81"})


def test_sql_is_detected_by_key_or_tool_name():
    assert POLICY.check_call("search_rows", {"sql": "drop table t"})
    assert POLICY.check_call("run_sql", {"q": "drop table t"})


def test_command_is_detected_in_any_argument_shape():
    assert POLICY.check_call("spawn", {"command": "rm", "args": ["-r", "-f", "x"]})
    assert POLICY.check_call("terminal_send", {"text": "rm -rf x"})
    assert POLICY.check_call("batch", {"commands": ["ls", "rm -rf x"]})
    assert POLICY.check_call("connect", {"host": "169.254.1.1"})


def test_custom_rules_are_applied():
    policy = CallPolicy(
        GatewaySettings(blocked_commands=("DROP TABLE", "kubectl delete"), blocked_network=("10.1.", "corp.test"))
    )
    assert policy.check_call("sql", {"sql": "drop table t"}) == (True, "DROP TABLE")
    assert policy.check_call("sql", {"sql": "drop view v"}) == (False, "DROP")
    assert policy.check_call("sh", {"cmd": "kubectl -n x delete pod y"})
    hosts = ("10.1.2.3", "10.10.2.3", "a.corp.test", "acorp.test")
    assert [bool(policy.check_call("get", {"url": host})) for host in hosts] == [True, False, True, False]
    with pytest.raises(ConfigError, match=r"blocked_network has '10\.0\.0\.0/99'"):
        CallPolicy(GatewaySettings(blocked_network=("10.0.0.0/99",)))
