-- From here on, a column named `tenant` holds the tenant's id.

-- What each served thread takes up. It is apart from `served`, whose rows are too wide to rewrite at each step.
CREATE TABLE sizes (
    thread TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    user TEXT NOT NULL,
    history_bytes INTEGER NOT NULL,
    record_bytes INTEGER NOT NULL
) STRICT;

CREATE INDEX sizes_by_user ON sizes (tenant, user);

INSERT INTO sizes
SELECT id, tenant, user,
    (SELECT coalesce(sum(octet_length(record)), 0) FROM checkpoints WHERE thread = served.id)
        + (SELECT coalesce(sum(octet_length(data)), 0) FROM events WHERE thread = served.id),
    octet_length(record)
FROM served;

-- The sequence numbers of the last erasure that was begun and of the last that was finished.
CREATE TABLE erasure_cursors (
    scope TEXT PRIMARY KEY,
    begun INTEGER NOT NULL,
    finished INTEGER NOT NULL
) STRICT;

-- What is still to be removed from the sandbox service.
CREATE TABLE cleanups (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    user TEXT NOT NULL,
    due_at INTEGER NOT NULL,
    newest_thread INTEGER NOT NULL,
    cleanup TEXT NOT NULL
) STRICT;

CREATE INDEX cleanups_by_time ON cleanups (due_at);
CREATE INDEX cleanups_by_user ON cleanups (tenant, user);

-- The names that earlier formats stored data under, until the sandbox service has said whose they are.
CREATE TABLE tenant_names (
    name TEXT PRIMARY KEY,
    upgraded_at INTEGER NOT NULL
) STRICT;

INSERT INTO tenant_names
SELECT name, CAST(unixepoch('subsec') * 1000000 AS INTEGER)
FROM (SELECT tenant AS name FROM served UNION SELECT json_extract(namespace, '$[0]') FROM store)
WHERE name IS NOT NULL;
