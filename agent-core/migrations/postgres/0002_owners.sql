-- The tables of SQLite's format 4, whose migration describes them.

CREATE TABLE sizes (
    thread TEXT COLLATE "C" PRIMARY KEY,
    tenant TEXT COLLATE "C" NOT NULL,
    "user" TEXT COLLATE "C" NOT NULL,
    history_bytes BIGINT NOT NULL,
    record_bytes BIGINT NOT NULL
);

CREATE INDEX sizes_by_user ON sizes (tenant, "user");

INSERT INTO sizes
SELECT id, tenant, "user",
    (SELECT coalesce(sum(octet_length(record)), 0) FROM checkpoints WHERE thread = served.id)
        + (SELECT coalesce(sum(octet_length(data)), 0) FROM events WHERE thread = served.id),
    octet_length(record)
FROM served;

CREATE TABLE erasure_cursors (
    scope TEXT COLLATE "C" PRIMARY KEY,
    begun BIGINT NOT NULL,
    finished BIGINT NOT NULL
);

CREATE TABLE cleanups (
    id TEXT COLLATE "C" PRIMARY KEY,
    tenant TEXT COLLATE "C" NOT NULL,
    "user" TEXT COLLATE "C" NOT NULL,
    due_at BIGINT NOT NULL,
    newest_thread BIGINT NOT NULL,
    cleanup TEXT NOT NULL
);

CREATE INDEX cleanups_by_time ON cleanups (due_at);
CREATE INDEX cleanups_by_user ON cleanups (tenant, "user");

CREATE TABLE tenant_names (
    name TEXT COLLATE "C" PRIMARY KEY,
    upgraded_at BIGINT NOT NULL
);

-- A pattern finds a namespace's first part, because Postgres cannot parse JSON that holds a NUL.
INSERT INTO tenant_names
SELECT name, (extract(epoch FROM now()) * 1000000)::BIGINT
FROM (SELECT tenant AS name FROM served UNION SELECT substring(namespace FROM '^[[]"([^"]*)"') FROM store) AS names
WHERE name IS NOT NULL;
