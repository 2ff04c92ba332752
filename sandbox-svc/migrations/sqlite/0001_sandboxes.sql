CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT;

-- Times are milliseconds since the Unix epoch, and durations are milliseconds.
CREATE TABLE sandboxes (
    id            TEXT PRIMARY KEY,
    tenant        TEXT NOT NULL,
    key           TEXT NOT NULL,
    template      TEXT NOT NULL,
    state         TEXT NOT NULL,
    env           TEXT NOT NULL, -- a JSON object
    abandon_after INTEGER,
    created_at    INTEGER NOT NULL,
    UNIQUE (tenant, key)
) STRICT;
