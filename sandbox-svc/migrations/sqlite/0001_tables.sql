-- Times are milliseconds since the Unix epoch, and durations are milliseconds.

-- One row: when a service last ran, and until when no timer may destroy a sandbox.
CREATE TABLE heartbeat (
    at         INTEGER NOT NULL,
    hold_until INTEGER NOT NULL
) STRICT;
INSERT INTO heartbeat VALUES (unixepoch() * 1000, 0);

CREATE TABLE tenants (
    name       TEXT PRIMARY KEY,
    quota      TEXT NOT NULL DEFAULT '{}', -- JSON: the fields that do not follow the config
    created_at INTEGER NOT NULL,
    running    INTEGER NOT NULL DEFAULT 0,
    cpu        INTEGER NOT NULL DEFAULT 0,
    commands   INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE tokens (
    id         TEXT PRIMARY KEY,
    hash       BLOB NOT NULL UNIQUE, -- SHA-256
    tenant     TEXT NOT NULL,
    role       INTEGER NOT NULL,     -- berth.v1.Role
    key        TEXT NOT NULL,
    template   TEXT NOT NULL,
    name       TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    created_by TEXT NOT NULL,
    expires_at INTEGER,
    revoked    INTEGER NOT NULL
) STRICT;

CREATE TABLE sandboxes (
    id          TEXT PRIMARY KEY,
    version     INTEGER NOT NULL,     -- for compare-and-swap
    unit        TEXT NOT NULL UNIQUE, -- the runtime's name for its container and storage
    tenant      TEXT NOT NULL REFERENCES tenants,
    key         TEXT NOT NULL,
    state       TEXT NOT NULL,
    cause       INTEGER NOT NULL,     -- berth.v1.Cause
    changed_at  INTEGER NOT NULL,
    awake       INTEGER NOT NULL,     -- whether the next two count toward quotas
    memory      INTEGER NOT NULL,
    millicpus   INTEGER NOT NULL,
    labels      TEXT NOT NULL,        -- JSON
    details     TEXT NOT NULL,        -- JSON
    -- Usage, which is outside the compare-and-swap.
    running     INTEGER NOT NULL DEFAULT 0,
    cpu         INTEGER NOT NULL DEFAULT 0,
    commands    INTEGER NOT NULL DEFAULT 0,
    seen_start  INTEGER NOT NULL DEFAULT 0,
    seen_cpu    INTEGER NOT NULL DEFAULT 0,
    seen_memory INTEGER NOT NULL DEFAULT 0,
    seen_pids   INTEGER NOT NULL DEFAULT 0,
    seen_disk   INTEGER NOT NULL DEFAULT 0,
    UNIQUE (tenant, key)
) STRICT;
CREATE INDEX sandboxes_awake ON sandboxes (tenant, memory, millicpus) WHERE awake;

-- Units that are no sandbox's: pooled, being filled, or retired. A retired one is remembered for a
-- while, in case the engine finishes making it after it was removed.
CREATE TABLE spare_units (
    unit       TEXT PRIMARY KEY,
    awake      INTEGER NOT NULL DEFAULT 0,
    memory     INTEGER NOT NULL DEFAULT 0,
    millicpus  INTEGER NOT NULL DEFAULT 0,
    retired_at INTEGER
) STRICT;

CREATE TABLE snapshots (
    id         TEXT PRIMARY KEY,
    tenant     TEXT NOT NULL REFERENCES tenants,
    key        TEXT NOT NULL,
    name       TEXT NOT NULL,
    ready      INTEGER NOT NULL, -- 0 while its file is being written or deleted
    size       INTEGER NOT NULL,
    sha256     TEXT NOT NULL,
    plain      INTEGER NOT NULL,
    created_at INTEGER NOT NULL
) STRICT;
CREATE INDEX snapshots_in_order ON snapshots (tenant, created_at, id);

CREATE TABLE events (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    at       INTEGER NOT NULL,
    tenant   TEXT NOT NULL,
    key      TEXT NOT NULL,
    sandbox  TEXT NOT NULL,
    state    INTEGER NOT NULL, -- berth.v1.SandboxState
    cause    INTEGER NOT NULL
) STRICT;
CREATE INDEX events_by_time ON events (at);

CREATE TABLE audit (
    at       INTEGER PRIMARY KEY, -- microseconds, made unique
    tenant   TEXT NOT NULL,
    token    TEXT NOT NULL,
    peer     TEXT NOT NULL,
    action   TEXT NOT NULL,
    key      TEXT NOT NULL,
    sandbox  TEXT NOT NULL,
    id       TEXT NOT NULL,
    detail   TEXT NOT NULL,
    outcome  TEXT,
    ended_at INTEGER,             -- microseconds
    ran      INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX audit_by_tenant ON audit (tenant);
CREATE INDEX audit_open ON audit (at) WHERE outcome IS NULL;

-- A record is ended only once, however often the journal is replayed.
CREATE TRIGGER count_command AFTER UPDATE OF ran ON audit WHEN NEW.ran BEGIN
    UPDATE tenants SET commands = commands + 1 WHERE name = NEW.tenant;
    UPDATE sandboxes SET commands = commands + 1 WHERE id = NEW.sandbox;
END;
