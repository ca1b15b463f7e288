"""Remembers which signed thinking passed through the proxy while the store could not be written.

The rows that say so are pending then, and are lost if the process ends. The thinking would look as if it had bypassed
the proxy, so its history would be sent without the rewrites that it is signed with. The backup is a ring buffer in a
file of fixed size, which can be overwritten on a full disk and needs no lock. It holds only hashes.
"""

import logging
import os
import struct
import threading
from contextlib import suppress
from pathlib import Path

from squeezr_addons.system import ensure_private_file

SIGNATURE_BACKUP_FILE = "signatures.bin"
SLOT_COUNT = 4096
# A sequence number (0 in an unused slot), the identity of the thinking, and a definitions id with its length.
_SLOT = struct.Struct("<Q16s17p")
_FILE_BYTES = SLOT_COUNT * _SLOT.size

logger = logging.getLogger(__name__)


class SignatureBackup:
    """The backup in `home`, or in memory if `home` is None. Only the proxy writes it."""

    def __init__(self, home: Path | None) -> None:
        self._path = home / SIGNATURE_BACKUP_FILE if home else None
        self._lock = threading.Lock()
        self._definitions_ids: dict[bytes, bytes] | None = None
        self._sequence_number = 0
        self._has_write_error = False

    def allocate_file(self) -> None:
        """Extend the file to its full size, if the disk has space. A deleted home directory is not created again."""
        if self._path is None or not os.path.isdir(self._path.parent):
            return
        with self._lock, suppress(OSError):
            if self._path.exists() and self._path.stat().st_size >= _FILE_BYTES:
                return
            with ensure_private_file(self._path).open("ab") as file:
                file.write(bytes(_FILE_BYTES - file.tell()))

    def add_signature(self, identity: bytes, definitions_id: bytes) -> None:
        """Record the thinking block with `identity`. `definitions_id` is b"" if its request was not stored either."""
        with self._lock:
            self._load_definitions_ids()[identity] = definitions_id
            self._sequence_number += 1
            if self._path is None:
                return
            try:
                with ensure_private_file(self._path).open("r+b") as file:
                    file.seek(self._sequence_number % SLOT_COUNT * _SLOT.size)
                    file.write(_SLOT.pack(self._sequence_number, identity, definitions_id))
            except OSError as error:
                if not self._has_write_error:
                    logger.warning("cannot write %s: %s. Keep the proxy running until it can.", self._path, error)
                self._has_write_error = True

    def find_definitions_id(self, identity: bytes) -> bytes | None:
        """Return the `definitions_id` that was recorded with `identity`, or None if that is not in the backup."""
        with self._lock:
            return self._load_definitions_ids().get(identity)

    def _load_definitions_ids(self) -> dict[bytes, bytes]:
        if self._definitions_ids is None:
            self._definitions_ids = {}
            for sequence_number, identity, definitions_id in _SLOT.iter_unpack(self._read_slots()):
                if sequence_number:
                    self._definitions_ids[identity] = definitions_id
                    self._sequence_number = max(self._sequence_number, sequence_number % 2**63)
        return self._definitions_ids

    def _read_slots(self) -> bytes:
        if self._path:
            with suppress(OSError), self._path.open("rb") as file:
                return file.read(_FILE_BYTES).ljust(_FILE_BYTES, b"\0")
        return b""
