"""Randomized tests: the forwarded history is append-only, and lossless rewrites can be restored from it."""

import random

import pytest

from tests.support.chat import Chat, make_policy, make_tool, number_lines
from tests.support.model import get_result_texts, is_extension_of, sign_request
from tests.support.reader import restore_results

POLICIES = [{"mode": mode} for mode in ("lossless", "soft", "normal", "aggressive", "critical")]
POLICIES += [{"bypass": True}, {"disabled": True}, {"dry_run": True}, {"skip_tools": ("Read",)}]


class RandomAgent:
    """Reads, writes and edits files with tabs, trailing spaces, blank lines and CRLF."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.files = {
            f"/repo/src/{name}.py": self.generate_lines(50, line_suffix)
            for name, line_suffix in (("a", ""), ("b", "\r"), ("c", ""))
        }

    def generate_lines(self, count, line_suffix=""):
        choose = self.random.choice

        def generate_line():
            code = f"value_{self.random.randrange(40)} = compute(ünï, {self.random.randrange(9)})"
            indented_code = choose(["", "\t", "\t\t", "    "]) + code
            content = choose(["", " ", "}", "7\tseven", *[indented_code] * 12])
            return content + choose(["", "", "  "])

        return [generate_line() + line_suffix for _ in range(count)]

    def run_random_action(self, chat):
        path = self.random.choice(list(self.files))
        lines = self.files[path]
        start = self.random.choice([0, 0, self.random.randrange(30)])
        part = lines[start : start + self.random.choice([2, 25, 99])]
        match self.random.randrange(7):
            case 0 | 1:
                chat.add_tool_call("Read", {"file_path": path, "offset": start + 1}, number_lines(part, start + 1))
            case 2:
                chat.add_tool_call("Bash", {"command": f"sed -n '{start + 1},99p' {path}"}, "\n".join(part))
            case 3:
                lines[start : start + 2] = new = self.generate_lines(self.random.choice([1, 12]))
                chat.add_tool_call(
                    "Edit", {"file_path": path, "old_string": "x", "new_string": "\n".join(new)}, "Edited."
                )
            case 4:
                self.files[path] = self.generate_lines(20) + part
                chat.add_tool_call("Write", {"file_path": path, "content": "\n".join(self.files[path])}, "Written.")
            case 5:
                diff_lines = [" +-"[index // 12 % 3] + line for index, line in enumerate(lines)]
                chat.add_tool_call(
                    "Bash",
                    {"command": "git diff"},
                    "\n".join([f"diff --git a{path} b{path}", "@@ -1 +1 @@", *diff_lines]),
                )
            case 6:
                chat.add_user_turn(f"Now do task {self.random.randrange(3)}.")


@pytest.mark.parametrize("seed", range(25))
def test_forwarded_history_is_append_only(home, seed):
    agent = RandomAgent(seed)
    first_chat = Chat(home)
    first_chat.fields["tools"].append(make_tool("Long", "Does a thing.\n\n" + "More about it follows here. " * 50))
    first_chat.policy = make_policy(**agent.random.choice(POLICIES))
    agent.run_random_action(first_chat)
    chats = [first_chat]
    for _ in range(30):
        chat = agent.random.choice(chats)
        match agent.random.randrange(8):
            case 0:
                chat.restart_engine()  # the other branches now use the store as a second process would
            case 1:
                chat.policy = make_policy(**agent.random.choice(POLICIES))
            case 2:
                length = agent.random.randrange(3, len(chat.messages) + 1, 2)
                fork = chat.fork_conversation(length)
                chats.append(fork)
                fork.sent = [sent for sent in chat.sent if len(sent["messages"]) <= length]
            case _:
                agent.run_random_action(chat)
                assert chat.has_valid_signatures
    for chat in chats:
        assert sign_request(chat.send_request())[1]
        assert all(map(is_extension_of, chat.sent[1:], chat.sent))


@pytest.mark.parametrize("seed", range(40))
def test_lossless_rewrites_restore_to_originals(seed):
    agent = RandomAgent(seed)
    chat = Chat()
    for _ in range(25):
        agent.run_random_action(chat)
    assert restore_results(chat.send_request()) == get_result_texts(chat.build_request())
    assert any("[squeezr: " in text for text in get_result_texts(chat.sent[-1]))
