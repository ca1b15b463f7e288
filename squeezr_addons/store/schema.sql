-- Format 2. `used` is a day of the store's own calendar (retention.py).
-- `entries.body` and `originals.text` are UTF-8, or a Zstandard frame of it.

CREATE TABLE meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

-- One row for each block of the rewrite log. `place` is its prefix hash, and `known_as` its result key.
CREATE TABLE entries (
    place BLOB NOT NULL UNIQUE,
    known_as BLOB,
    accepted INTEGER NOT NULL,
    used INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX entries_known_as ON entries (known_as) WHERE known_as IS NOT NULL;

-- One row for each request that was forwarded, by its last prefix hash (`tip`). `choices` is a definitions id.
CREATE TABLE turns (
    tip BLOB PRIMARY KEY,
    choices BLOB NOT NULL,
    state TEXT NOT NULL,
    used INTEGER NOT NULL
) WITHOUT ROWID;

-- One row for each response key (`mark`) of a proxied response.
CREATE TABLE replies (
    mark BLOB NOT NULL,
    tip BLOB NOT NULL,
    choices BLOB NOT NULL,
    used INTEGER NOT NULL,
    arguments BLOB,
    UNIQUE (mark, tip)
);

-- The rewrites of a conversation's tool definitions and system blocks.
CREATE TABLE choices (id BLOB NOT NULL UNIQUE, used INTEGER NOT NULL, body BLOB NOT NULL);

CREATE TABLE originals (id TEXT NOT NULL UNIQUE, used INTEGER NOT NULL, text BLOB NOT NULL);

CREATE TABLE routes (id TEXT PRIMARY KEY, used INTEGER, body BLOB NOT NULL) WITHOUT ROWID;

-- The last use of each request's cache entry, by the prefix hash of the request's last block.
CREATE TABLE touches (
    root BLOB NOT NULL UNIQUE,
    at REAL NOT NULL,
    steady REAL NOT NULL,
    lifetime INTEGER NOT NULL,
    used INTEGER NOT NULL
);

CREATE TABLE notes (project BLOB NOT NULL UNIQUE, used INTEGER NOT NULL, body BLOB NOT NULL);

-- Cached model responses, by a digest of the request.
CREATE TABLE answers (key BLOB NOT NULL UNIQUE, used INTEGER NOT NULL, body BLOB NOT NULL);

CREATE TABLE records (id INTEGER PRIMARY KEY, conversation BLOB, body BLOB NOT NULL);
CREATE INDEX records_conversation ON records (conversation) WHERE conversation IS NOT NULL;

-- Sums of records, by buckets such as 'day 2027-01-02'.
CREATE TABLE rollups (bucket TEXT PRIMARY KEY, used INTEGER, body BLOB NOT NULL);
CREATE INDEX rollups_used ON rollups (used) WHERE used IS NOT NULL;
