"""A small tmpfs that can be filled or made read-only. Only commands run with `command_prefix` see it."""

import os
import subprocess

from tests.support.proxy import wait_until


class TmpfsMount:
    def __init__(self, directory):
        directory.mkdir()
        self.directory = directory
        is_root = os.geteuid() == 0
        unshare = ["unshare", "--mount", *([] if is_root else ["--map-root-user"])]
        script = 'mount -t tmpfs -o size=16m,mode=700 none "$0" && touch "$0.mounted" && exec cat'
        self._namespace_process = subprocess.Popen([*unshare, "sh", "-c", script, directory], stdin=subprocess.PIPE)
        wait_until(lambda: os.path.exists(f"{directory}.mounted") or self._namespace_process.poll() is not None)
        assert self._namespace_process.poll() is None, "this test needs mount namespaces"
        user_options = [] if is_root else ["--user", "--preserve-credentials"]
        self.command_prefix = ["nsenter", f"--target={self._namespace_process.pid}", "--mount", *user_options]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._namespace_process.communicate()

    def run_shell(self, script):
        """Run `script` in the mount namespace with the directory as $0, and return its output."""
        return subprocess.check_output([*self.command_prefix, "sh", "-c", script, self.directory], text=True)

    def fill_disk(self):
        self.run_shell('cat /dev/zero >> "$0/filler" 2>/dev/null; true')

    def remount_read_only(self):
        self.run_shell('mount -o remount,ro "$0"')

    def restore_writes(self):
        self.run_shell('mount -o remount,rw "$0" && rm -f "$0/filler"')
