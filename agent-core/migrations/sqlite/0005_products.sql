-- Each run of a served thread. `run` is the truth, and the other columns are for finding it.
CREATE TABLE runs (
    thread TEXT NOT NULL,
    number INTEGER NOT NULL,
    id TEXT NOT NULL,
    request_id TEXT NOT NULL,
    run TEXT NOT NULL,
    PRIMARY KEY (thread, number)
) STRICT;

CREATE INDEX runs_by_id ON runs (id);

-- The messages and files that go with a run's prompt, until the thread's state has them.
CREATE TABLE inputs (
    thread TEXT NOT NULL,
    number INTEGER NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (thread, number)
) STRICT;

-- Decisions, and calls of business tools. `outcome` is empty while a call runs.
CREATE TABLE audit (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    user TEXT NOT NULL,
    thread TEXT NOT NULL,
    outcome TEXT NOT NULL,
    entry TEXT NOT NULL
) STRICT;

CREATE INDEX audit_by_tenant ON audit (tenant, id);
CREATE INDEX audit_by_user ON audit (tenant, user, id);
CREATE INDEX audit_by_thread ON audit (thread, id);
CREATE INDEX audit_in_flight ON audit (thread) WHERE outcome = '';

-- Tokens for each day since 1970, with their cost in billionths. An empty user stands for the whole tenant.
CREATE TABLE spending (
    tenant TEXT NOT NULL,
    user TEXT NOT NULL,
    day INTEGER NOT NULL,
    model TEXT NOT NULL,
    tenant_name TEXT NOT NULL,
    calls INTEGER NOT NULL,
    unpriced_calls INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    cache_read_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost INTEGER NOT NULL,
    PRIMARY KEY (tenant, user, day, model)
) STRICT;

-- The budgets that replace the config's. An empty user stands for the whole tenant.
CREATE TABLE budgets (
    tenant TEXT NOT NULL,
    user TEXT NOT NULL,
    budget TEXT NOT NULL,
    PRIMARY KEY (tenant, user)
) STRICT;

-- The index for searching the store by meaning. It can be made again from the store, so no backup has it.
-- Each version of a value has a number of its own. `model` is the one that has indexed it, and is empty until then.
CREATE TABLE versions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace TEXT NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL DEFAULT '',
    is_partial INTEGER NOT NULL DEFAULT 0,
    UNIQUE (namespace, key)
) STRICT;

CREATE INDEX versions_by_namespace ON versions (namespace, model);
CREATE INDEX versions_by_model ON versions (model);
CREATE INDEX versions_in_part ON versions (namespace) WHERE is_partial;

-- `start` and `length` place a passage in the value's text. `embedding` has little-endian 32-bit floats.
CREATE TABLE passages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    version INTEGER NOT NULL,
    namespace TEXT NOT NULL,
    model TEXT NOT NULL,
    start INTEGER NOT NULL,
    length INTEGER NOT NULL,
    embedding BLOB NOT NULL
) STRICT;

CREATE INDEX passages_by_version ON passages (version);
CREATE INDEX passages_by_namespace ON passages (namespace, model);

INSERT INTO versions (namespace, key) SELECT namespace, key FROM store;

-- Triggers keep the index in step with every write, in that write's own transaction.
CREATE TRIGGER store_inserted AFTER INSERT ON store BEGIN
    INSERT INTO versions (namespace, key) VALUES (NEW.namespace, NEW.key);
END;

CREATE TRIGGER store_updated AFTER UPDATE ON store BEGIN
    DELETE FROM versions WHERE namespace = OLD.namespace AND key = OLD.key;
    INSERT INTO versions (namespace, key) VALUES (NEW.namespace, NEW.key);
END;

CREATE TRIGGER store_deleted AFTER DELETE ON store BEGIN
    DELETE FROM versions WHERE namespace = OLD.namespace AND key = OLD.key;
END;

CREATE TRIGGER version_deleted AFTER DELETE ON versions BEGIN
    DELETE FROM passages WHERE version = OLD.number;
END;
