"""Reads and replaces another program's file, preserving its BOM, line endings, owner and permissions."""

import codecs
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

MAX_FILE_BYTES = 64 << 20


def read_file_bytes(path: Path) -> bytes:
    """Return the contents of `path`, or b"" if it does not exist."""
    if not path.exists():
        return b""
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise ValueError(f"its size of {size:,} bytes is larger than the limit of 64 MB")
    return path.read_bytes()


def read_file_text(path: Path) -> str:
    return decode_text(read_file_bytes(path))


def is_nonempty_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def decode_text(data: bytes) -> str:
    """Return `data` as text, without a BOM and with LF for CRLF. `encode_text_like` restores both."""
    if b"\0" in data:
        raise ValueError("not UTF-8 text")
    text = data.decode("utf-8-sig", "surrogateescape")
    if _is_crlf(data):
        return text.replace("\r\n", "\n")
    return text


def encode_text_like(original: bytes, text: str) -> bytes:
    """Return `text` encoded with the BOM and line endings of `original`."""
    if _is_crlf(original):
        text = text.replace("\n", "\r\n")
    encoding = "utf-8-sig" if original.startswith(codecs.BOM_UTF8) else "utf-8"
    return text.encode(encoding, "surrogateescape")


def replace_file(path: Path, data: bytes) -> None:
    """Atomically write `data` to `path`, following symlinks and keeping owner and mode. A new file has mode 0600."""
    target = path.resolve()
    metadata = target.stat() if target.exists() else None
    if metadata and not metadata.st_mode & stat.S_IWUSR:
        raise ValueError("read-only")
    target.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temp_path = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        if metadata:
            # PermissionError: the user is not in the file's group. AttributeError: Windows has no chown.
            with suppress(PermissionError, AttributeError):
                os.chown(temp_path, metadata.st_uid, metadata.st_gid)
            os.chmod(temp_path, stat.S_IMODE(metadata.st_mode))
        os.replace(temp_path, target)
    finally:
        Path(temp_path).unlink(missing_ok=True)


def _is_crlf(data: bytes) -> bool:
    return 0 < data.count(b"\r\n") == data.count(b"\n")
