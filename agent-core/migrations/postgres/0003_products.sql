-- The tables of SQLite's format 5, whose migration describes them.

CREATE TABLE runs (
    thread TEXT COLLATE "C" NOT NULL,
    number BIGINT NOT NULL,
    id TEXT COLLATE "C" NOT NULL,
    request_id TEXT COLLATE "C" NOT NULL,
    run TEXT NOT NULL,
    PRIMARY KEY (thread, number)
);

CREATE INDEX runs_by_id ON runs (id);

CREATE TABLE inputs (
    thread TEXT COLLATE "C" NOT NULL,
    number BIGINT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (thread, number)
);

CREATE TABLE audit (
    id TEXT COLLATE "C" PRIMARY KEY,
    tenant TEXT COLLATE "C" NOT NULL,
    "user" TEXT COLLATE "C" NOT NULL,
    thread TEXT COLLATE "C" NOT NULL,
    outcome TEXT NOT NULL,
    entry TEXT NOT NULL
);

CREATE INDEX audit_by_tenant ON audit (tenant, id);
CREATE INDEX audit_by_user ON audit (tenant, "user", id);
CREATE INDEX audit_by_thread ON audit (thread, id);
CREATE INDEX audit_in_flight ON audit (thread) WHERE outcome = '';

CREATE TABLE spending (
    tenant TEXT COLLATE "C" NOT NULL,
    "user" TEXT COLLATE "C" NOT NULL,
    day BIGINT NOT NULL,
    model TEXT COLLATE "C" NOT NULL,
    tenant_name TEXT NOT NULL,
    calls BIGINT NOT NULL,
    unpriced_calls BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    cache_read_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost BIGINT NOT NULL,
    PRIMARY KEY (tenant, "user", day, model)
);

CREATE TABLE budgets (
    tenant TEXT COLLATE "C" NOT NULL,
    "user" TEXT COLLATE "C" NOT NULL,
    budget TEXT NOT NULL,
    PRIMARY KEY (tenant, "user")
);

CREATE TABLE versions (
    number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    namespace TEXT COLLATE "C" NOT NULL,
    key TEXT COLLATE "C" NOT NULL,
    model TEXT COLLATE "C" NOT NULL DEFAULT '',
    is_partial BOOLEAN NOT NULL DEFAULT FALSE
);

CREATE UNIQUE INDEX versions_by_key ON versions (namespace, hashed(key));
CREATE INDEX versions_by_namespace ON versions (namespace, model);
CREATE INDEX versions_by_model ON versions (model);
CREATE INDEX versions_in_part ON versions (namespace) WHERE is_partial;

-- The column `embedding` is added when it is first needed, since only searches need the extension pgvector.
CREATE TABLE passages (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    version BIGINT NOT NULL REFERENCES versions ON DELETE CASCADE,
    namespace TEXT COLLATE "C" NOT NULL,
    model TEXT COLLATE "C" NOT NULL,
    start BIGINT NOT NULL,
    length BIGINT NOT NULL
);

CREATE INDEX passages_by_version ON passages (version);
CREATE INDEX passages_by_namespace ON passages (namespace, model);

INSERT INTO versions (namespace, key) SELECT namespace, key FROM store;

CREATE FUNCTION follow_store() RETURNS TRIGGER LANGUAGE plpgsql SET search_path = berth_agent AS $$
BEGIN
    IF TG_OP <> 'INSERT' THEN
        DELETE FROM versions WHERE namespace = OLD.namespace AND hashed(key) = hashed(OLD.key);
    END IF;
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO versions (namespace, key) VALUES (NEW.namespace, NEW.key);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER store_changed AFTER INSERT OR UPDATE OR DELETE ON store FOR EACH ROW EXECUTE FUNCTION follow_store();
