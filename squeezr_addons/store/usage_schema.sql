-- The tables that format 2 adds for statistics. The `id` of the first two is that of a record.

CREATE TABLE IF NOT EXISTS record_facets (
    id INTEGER PRIMARY KEY,
    project BLOB NOT NULL,
    conversation TEXT NOT NULL,
    tools BLOB NOT NULL,
    outcomes BLOB NOT NULL,
    keywords BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS record_facets_conversation ON record_facets (conversation);

-- The command or path of each new block. This is conversation text.
CREATE TABLE IF NOT EXISTS record_labels (
    id INTEGER PRIMARY KEY,
    used INTEGER NOT NULL,
    search_text BLOB NOT NULL,
    body BLOB NOT NULL
);

CREATE TABLE IF NOT EXISTS conversations (
    id TEXT PRIMARY KEY,
    session BLOB NOT NULL,
    is_subagent INTEGER NOT NULL,
    last_record INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS conversations_session ON conversations (session);
CREATE INDEX IF NOT EXISTS conversations_last_record ON conversations (last_record);

-- The names and sizes of the tools and skills that a request carried.
CREATE TABLE IF NOT EXISTS definition_sets (digest BLOB PRIMARY KEY, body BLOB NOT NULL);

-- `name` is the digest of a set that was sent, or the name of a definition that was used.
CREATE TABLE IF NOT EXISTS definition_usage (
    day INTEGER NOT NULL,
    client TEXT NOT NULL,
    name BLOB NOT NULL,
    call_count INTEGER NOT NULL,
    usd_per_token REAL NOT NULL,
    UNIQUE (day, client, name)
);
