import pytest

from squeezr_addons.compression.tool_calls import classify_call


@pytest.mark.parametrize(
    "command",
    [
        "cat a.py",
        "cd src && sed -n '1,40p' a.py; echo done",
        "nl -ba a.py | sed -n 10,20p",
        "head -n 5 'my file.txt' 2>/dev/null",
        "make && tail -20 a.c",
        "git -C repo show HEAD~1:src/a.py",
        "git blame a.py",
        'bash -lc "cat a.py"',
        "ssh host 'cat /etc/nginx.conf'",
        "docker exec web cat config.yml",
        "find . -name '*.py' -exec cat {} +",
        "git ls-files | xargs cat",
        'for f in *.py; do echo "$f"; cat "$f"; done',
        'echo "$(cat a.py)"',
        "cat < a.py",
        "bash <<< 'cat a.py'",
        "jq . package.json",
        "LC_ALL=C sudo /bin/cat a.py",
        "python3 - <<'EOF'\nprint(open('a.py').read())\nEOF",
        "Get-Content a.py",
        "git --git-dir repo/.git show HEAD:a.py",
        "hg cat a.py",
        "conda run cat a.py",
        "gzip -dc a.py.gz",
        "sed -ne1,9p a.py",
        "cat a.py > /dev/tty",
        "cat a.py 3> trace",
        "cat regress/expected/join.out",
        "grep ghcr images.txt",
        "grep -e a -e 404 -A 2 Makefile",
        "grep -rh ghcr deploy",
        "curl https://raw.githubusercontent.com/o/r/main/a.py",
    ],
)
def test_file_reading_command_has_file_content(command):
    assert classify_call("Bash", {"command": command}).output_type.has_file_content


@pytest.mark.parametrize(
    "command",
    [
        "pytest -q 2>&1 | tail -n 20",
        "cargo build | sed 's/a/b/' | grep error",
        "tail -100 server.log",
        "cat > a.py <<'EOF'\ncat b.py\nEOF\npython a.py",
        "git commit -m \"$(cat <<'EOF'\nFix it\nEOF\n)\"",
        "sed -i s/a/b/ a.py && make",
        "cat a.py | wc -l",
        "echo 'cat a.py'  # cat b.py",
        "rg --files",
        "grep error server.log",
        "cat a.py &> copy",
    ],
)
def test_output_only_command_is_not_exact(command):
    assert not classify_call("Bash", {"command": command}).is_exact


@pytest.mark.parametrize(
    ("tool", "arguments", "is_file"),
    [
        ("Read", {"file_path": "a.py"}, True),
        ("read", {"filePath": "a.py"}, True),
        ("mcp__github__get_file_contents", {"repo": "r"}, True),
        ("mcp__docs__fetch", {"path": "a.md"}, True),
        ("shell", {"command": ["bash", "-lc", "cat a.py"]}, True),
        ("mcp__code__find_symbol", {"relative_path": "a.py"}, True),
        ("Grep", {"pattern": "x", "path": "images.txt", "output_mode": "content", "-n": False}, True),
        ("Read", {"file_path": "build.log"}, False),
        ("Glob", {"pattern": "*.py", "path": "src"}, False),
        ("mcp__tracker__list_issues", {}, False),
    ],
)
def test_tool_call_file_content_follows_name_and_arguments(tool, arguments, is_file):
    assert classify_call(tool, arguments).output_type.has_file_content == is_file


@pytest.mark.parametrize(
    "command", ["git diff", "git show abc123", "git log -U3", "svn diff", "black --diff .", "grep -A3 x a.py", "rg x"]
)
def test_diff_and_search_commands_are_exact(command):
    assert classify_call("Bash", {"command": command}).is_exact


@pytest.mark.parametrize("command", ["grep -n x a.py", "grep x a.py b.py", "grep -r x src", "rg a.b", "grep x *.py"])
def test_search_with_file_names_or_line_numbers_is_not_file_read(command):
    assert not classify_call("Bash", {"command": command}).output_type.has_file_content


def test_label_omits_a_credential_in_the_command():
    call = classify_call("Bash", {"command": "login --with ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4xY7zA0bC3dE6"})
    assert "login" in call.label
    assert "aB3dE6" not in call.label
