-- What the agent service knows of a thread besides its checkpoints. `record` is the truth, and the
-- other columns are for finding it.
CREATE TABLE served (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    tenant TEXT NOT NULL,
    user TEXT NOT NULL,
    sandbox_key TEXT NOT NULL,
    status INTEGER NOT NULL,
    has_work INTEGER NOT NULL,
    record TEXT NOT NULL
) STRICT;

CREATE INDEX served_by_tenant ON served (tenant, number);
CREATE INDEX served_by_user ON served (tenant, user, number);
CREATE INDEX served_by_status ON served (tenant, status, number);
CREATE INDEX served_with_work ON served (number) WHERE has_work;

CREATE TABLE events (
    thread TEXT NOT NULL,
    position INTEGER NOT NULL,
    type TEXT NOT NULL,
    data TEXT NOT NULL,
    PRIMARY KEY (thread, position)
) STRICT;
