-- The changes of ../sqlite/0004_owners.sql, whose comments say what they mean.

ALTER TABLE tenants RENAME COLUMN name TO id;
ALTER TABLE tenants ADD COLUMN name TEXT COLLATE "C" NOT NULL DEFAULT '';
UPDATE tenants SET name = id;

ALTER TABLE tenants ADD COLUMN removed BOOLEAN NOT NULL DEFAULT FALSE;
CREATE UNIQUE INDEX tenants_by_name ON tenants (name) WHERE NOT removed;

CREATE TABLE erasures (
    sequence    BIGINT PRIMARY KEY,
    tenant      TEXT COLLATE "C" NOT NULL,
    user_digest TEXT NOT NULL,
    request_id  TEXT NOT NULL
);
CREATE INDEX erasures_by_user ON erasures (tenant, user_digest);
ALTER TABLE tenants ADD COLUMN last_erasure BIGINT NOT NULL DEFAULT 0;
CREATE INDEX audit_by_key ON audit (tenant, key);

CREATE TABLE narrowings (
    tenant TEXT COLLATE "C" NOT NULL,
    key    TEXT COLLATE "C" NOT NULL,
    hosts  TEXT NOT NULL,
    PRIMARY KEY (tenant, key)
);

ALTER TABLE heartbeat ADD COLUMN medium TEXT NOT NULL DEFAULT '';

-- Messages between replicas that not all have confirmed. Each replica reads these every second.
CREATE TABLE outbox (
    id      BIGSERIAL PRIMARY KEY,
    at      TIMESTAMPTZ NOT NULL DEFAULT now(),
    message TEXT NOT NULL
);
