"""Finds transcripts, and reads them from plain or compressed files and from OpenCode's database."""

import gzip
import json
import os
import sqlite3
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from squeezr_addons import rawjson
from squeezr_addons.errors import SqueezrError
from squeezr_addons.rawjson import Json
from squeezr_addons.replay.formats import ENTRY_ERRORS, Transcript, parse_transcript

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SAMPLE_TRANSCRIPT_PATH = Path(__file__).with_name("sample.json.gz")
MAX_TRANSCRIPT_BYTES = 256 << 20
_TRANSCRIPT_SUFFIXES = tuple(base + codec for base in (".jsonl", ".json") for codec in ("", ".gz", ".zst"))
_SUBAGENT_METADATA_SUFFIX = ".meta.json"
_OPENCODE_DATABASE_PATTERN = "opencode*.db"


class TranscriptError(SqueezrError):
    pass


class TranscriptSource(NamedTuple):
    """A transcript file, or one session in OpenCode's database."""

    path: Path
    session_id: str = ""
    modified_at: float = 0.0

    def __str__(self) -> str:
        return f"{self.path} ({self.session_id})" if self.session_id else str(self.path)


def list_transcript_locations() -> list[tuple[Path, str]]:
    """Return each client's transcript directory and the glob pattern of its transcripts."""
    home = Path.home()
    codex_home = Path(os.environ.get("CODEX_HOME") or home / ".codex")
    return [
        (Path(os.environ.get("CLAUDE_CONFIG_DIR") or home / ".claude") / "projects", "**/*.jsonl"),
        (codex_home / "sessions", "**/rollout-*.jsonl*"),
        (codex_home / "archived_sessions", "**/rollout-*.jsonl*"),
        (Path(os.environ.get("GEMINI_CLI_HOME") or home) / ".gemini" / "tmp", "*/chats/**/*.json*"),
        (Path(os.environ.get("XDG_DATA_HOME") or home / ".local" / "share") / "opencode", _OPENCODE_DATABASE_PATTERN),
    ]


def find_default_transcripts() -> list[TranscriptSource]:
    """Return the transcripts in the clients' own directories, newest first."""
    paths = [path for directory, pattern in list_transcript_locations() for path in directory.glob(pattern)]
    sources = [source for path in filter(_is_transcript_file, paths) for source in _list_sources(path)]
    return sorted(sources, key=lambda source: source.modified_at, reverse=True)


def find_transcripts(paths: Iterable[Path]) -> list[TranscriptSource]:
    """Return the files in `paths` with their subagents' files, and the transcripts under its directories."""
    files = []
    for path in paths:
        if not path.exists():
            raise TranscriptError(f"{path}: no such file or directory")
        directory = path
        if not path.is_dir():
            files.append(path)
            directory = path.with_suffix("") / "subagents"
        files += sorted(filter(_is_transcript_file, directory.rglob("*")))
    unique_files = dict.fromkeys(file.resolve() for file in files)
    return [source for file in unique_files for source in _list_sources(file)]


def read_transcript(source: TranscriptSource) -> Transcript:
    """Parse `source`, counting its corrupt entries. Raise `TranscriptError` if it holds no model call."""
    if source.path.suffix.lower() == ".db":
        entries, corrupt_line_count = _read_opencode_session(source)
    else:
        entries, corrupt_line_count = _parse_entries(_read_bytes(source.path))
    if not (entries or corrupt_line_count):
        raise TranscriptError(f"{source}: is empty")
    transcript = parse_transcript(entries)
    if transcript is None and corrupt_line_count:
        raise TranscriptError(f"{source}: is neither one JSON object nor JSON Lines of objects, or is cut short")
    if transcript is None:
        raise TranscriptError(
            f"{source}: holds no conversation of Claude Code, Codex, Gemini CLI or OpenCode,"
            " and no `messages` in Anthropic's format"
        )
    transcript.corrupt_line_count += corrupt_line_count
    if not transcript.list_sessions():
        reason = "no readable model call" if transcript.corrupt_line_count else "no model call"
        raise TranscriptError(f"{source}: holds {reason}")
    if transcript.client == "Gemini CLI":
        transcript.set_project(_read_gemini_project(source.path))
    return transcript


def _is_transcript_file(path: Path) -> bool:
    name = path.name.lower()
    has_suffix = name.endswith(_TRANSCRIPT_SUFFIXES) and not name.endswith(_SUBAGENT_METADATA_SUFFIX)
    return (has_suffix or path.match(_OPENCODE_DATABASE_PATTERN)) and path.is_file()


def _list_sources(path: Path) -> list[TranscriptSource]:
    if path.suffix.lower() == ".db":
        # The error is raised again, and reported, when the source is read.
        with suppress(TranscriptError), _open_database(path) as database:
            rows = database.execute("SELECT id, time_updated / 1000.0 FROM session ORDER BY time_created")
            return [TranscriptSource(path, session_id, modified_at) for session_id, modified_at in rows]
    return [TranscriptSource(path, modified_at=path.stat().st_mtime)]


@contextmanager
def _open_database(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            yield database
    except sqlite3.Error as error:
        raise TranscriptError(f"{path}: is not a readable OpenCode database: {error}") from None


def _read_opencode_session(source: TranscriptSource) -> tuple[list[Json], int]:
    """Return the session as the one object that `opencode export` prints, and the number of corrupt rows."""
    parameters = (source.session_id,)
    with _open_database(source.path) as database:
        session = database.execute("SELECT directory, parent_id FROM session WHERE id = ?", parameters).fetchone()
        query = "SELECT {}, CAST(data AS BLOB) FROM {} WHERE session_id = ? ORDER BY time_created, id"
        message_rows = database.execute(query.format("id", "message"), parameters).fetchall()
        part_rows = database.execute(query.format("message_id", "part"), parameters).fetchall()
    if session is None:
        return [], 0
    messages: dict[str, Json] = {}
    corrupt_row_count = 0
    for message_id, data in message_rows:
        messages[message_id] = {"info": (_parse_object(data) or {}) | {"id": message_id}, "parts": []}
    for message_id, data in part_rows:
        part = _parse_object(data)
        if part and message_id in messages:
            messages[message_id]["parts"].append(part)
        else:
            corrupt_row_count += 1
    info = {"directory": session[0], "parentID": session[1]}
    return [{"info": info, "messages": list(messages.values())}], corrupt_row_count


def _read_gemini_project(path: Path) -> str:
    """Return the directory that Gemini CLI records beside the `chats` directory that contains `path`, or ""."""
    for directory in path.parents:
        if directory.name == "chats":
            with suppress(OSError, ValueError):
                return directory.with_name(".project_root").read_text(encoding="utf-8").strip()
    return ""


def _read_bytes(path: Path) -> bytes:
    """Return the decompressed content of `path` as UTF-8 without a BOM."""
    open_file = {".gz": gzip.GzipFile, ".zst": zstd.ZstdFile}.get(path.suffix.lower(), open)
    try:
        with open_file(path, "rb") as file:
            data: bytes = file.read(MAX_TRANSCRIPT_BYTES + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise TranscriptError(f"{path}: {error}") from None
    if len(data) > MAX_TRANSCRIPT_BYTES:
        raise TranscriptError(f"{path}: larger than the limit of 256 MB")
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding, "replace").encode()


def _parse_entries(data: bytes) -> tuple[list[Json], int]:
    """Return the objects of a JSON object, array or JSON Lines document, and the number of other entries."""
    document = _parse_object(data)
    if document is not None:
        return [document], 0
    with suppress(*ENTRY_ERRORS):
        values = rawjson.decode_json(data)
        if isinstance(values, list):
            objects = [value for value in values if isinstance(value, dict)]
            return objects, len(values) - len(objects)
    entries = [_parse_object(line) for line in data.splitlines() if line.strip()]
    return [entry for entry in entries if entry is not None], entries.count(None)


def _parse_object(data: bytes) -> Json:
    try:
        value = rawjson.decode_json(data)
    except ENTRY_ERRORS:
        return None
    return value if isinstance(value, dict) else None
