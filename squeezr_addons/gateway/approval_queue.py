"""The queue of tool calls that wait for `squeezr approve`.

Each call is a file whose suffix is its state, so that every gateway process and every terminal sees it.
"""

import time
from contextlib import suppress
from pathlib import Path

from squeezr_addons.compression.secrets import mask_credentials
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import write_private_file

APPROVAL_TTL_SECONDS = 600

_PENDING_SUFFIX = ".asked"
_APPROVED_SUFFIX = ".approved"
_DENIED_SUFFIX = ".denied"


class ApprovalQueue:
    def __init__(self, home: Path) -> None:
        self._directory = home / "approvals"

    def add_call(self, call_id: str, description: str) -> None:
        self._delete_expired_files()
        self._directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private_file(self._directory / f"{call_id}{_PENDING_SUFFIX}", mask_credentials(description))

    def list_pending_calls(self) -> dict[str, str]:
        """Return the description of each undecided call, by call id."""
        self._delete_expired_files()
        descriptions = {}
        for path in self._directory.glob(f"*{_PENDING_SUFFIX}"):
            with suppress(FileNotFoundError):
                descriptions[path.stem] = path.read_text(encoding="utf-8")
        return descriptions

    def record_decision(self, call_id: str, *, is_approved: bool) -> str:
        """Approve or deny the pending call `call_id`, and return its description."""
        description = self.list_pending_calls().get(call_id)
        if description is None:
            raise SqueezrError(f"no pending call has the id {call_id!r}; `squeezr approve` lists the pending calls")
        path = self._directory / f"{call_id}{_PENDING_SUFFIX}"
        path.touch()
        path.replace(path.with_suffix(_APPROVED_SUFFIX if is_approved else _DENIED_SUFFIX))
        return description

    def pop_decision(self, call_id: str) -> bool | None:
        """Return whether `call_id` was approved, or None if it is undecided. A decision is returned only once."""
        self._delete_expired_files()
        for suffix in (_DENIED_SUFFIX, _APPROVED_SUFFIX):
            with suppress(FileNotFoundError):
                (self._directory / f"{call_id}{suffix}").unlink()
                return suffix == _APPROVED_SUFFIX
        return None

    def _delete_expired_files(self) -> None:
        for path in self._directory.glob("*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > APPROVAL_TTL_SECONDS:
                    path.unlink()
