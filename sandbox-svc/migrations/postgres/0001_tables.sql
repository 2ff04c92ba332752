-- The tables of ../sqlite, whose comments say what the columns mean. Text that is sorted is sorted
-- by its bytes, as it is there.

CREATE TABLE heartbeat (
    at         BIGINT NOT NULL,
    hold_until BIGINT NOT NULL,
    isolated   BOOLEAN NOT NULL DEFAULT FALSE
);
INSERT INTO heartbeat VALUES (extract(epoch FROM now()) * 1000, 0);

CREATE TABLE tenants (
    name       TEXT COLLATE "C" PRIMARY KEY,
    quota      TEXT NOT NULL DEFAULT '{}',
    created_at BIGINT NOT NULL,
    running    BIGINT NOT NULL DEFAULT 0,
    cpu        BIGINT NOT NULL DEFAULT 0,
    commands   BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE tokens (
    id         TEXT COLLATE "C" PRIMARY KEY,
    hash       BYTEA NOT NULL UNIQUE,
    tenant     TEXT COLLATE "C" NOT NULL,
    role       BIGINT NOT NULL,
    key        TEXT NOT NULL,
    template   TEXT NOT NULL,
    name       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    created_by TEXT NOT NULL,
    expires_at BIGINT,
    revoked    BOOLEAN NOT NULL
);

CREATE TABLE sandboxes (
    id          TEXT COLLATE "C" PRIMARY KEY,
    version     BIGINT NOT NULL,
    unit        TEXT COLLATE "C" NOT NULL UNIQUE,
    tenant      TEXT COLLATE "C" NOT NULL REFERENCES tenants,
    key         TEXT COLLATE "C" NOT NULL,
    state       TEXT NOT NULL,
    cause       BIGINT NOT NULL,
    changed_at  BIGINT NOT NULL,
    awake       BOOLEAN NOT NULL,
    memory      BIGINT NOT NULL,
    millicpus   BIGINT NOT NULL,
    labels      TEXT NOT NULL,
    details     TEXT NOT NULL,
    running     BIGINT NOT NULL DEFAULT 0,
    cpu         BIGINT NOT NULL DEFAULT 0,
    commands    BIGINT NOT NULL DEFAULT 0,
    seen_start  BIGINT NOT NULL DEFAULT 0,
    seen_cpu    BIGINT NOT NULL DEFAULT 0,
    seen_memory BIGINT NOT NULL DEFAULT 0,
    seen_pids   BIGINT NOT NULL DEFAULT 0,
    seen_disk   BIGINT NOT NULL DEFAULT 0,
    UNIQUE (tenant, key)
);
CREATE INDEX sandboxes_awake ON sandboxes (tenant, memory, millicpus) WHERE awake;

CREATE TABLE spare_units (
    unit       TEXT COLLATE "C" PRIMARY KEY,
    awake      BOOLEAN NOT NULL DEFAULT FALSE,
    memory     BIGINT NOT NULL DEFAULT 0,
    millicpus  BIGINT NOT NULL DEFAULT 0,
    retired_at BIGINT,
    replica    BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE snapshots (
    id         TEXT COLLATE "C" PRIMARY KEY,
    tenant     TEXT COLLATE "C" NOT NULL REFERENCES tenants,
    key        TEXT NOT NULL,
    name       TEXT NOT NULL,
    ready      BOOLEAN NOT NULL,
    size       BIGINT NOT NULL,
    sha256     TEXT NOT NULL,
    plain      BOOLEAN NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX snapshots_in_order ON snapshots (tenant, created_at, id);

CREATE TABLE events (
    sequence BIGSERIAL PRIMARY KEY,
    at       BIGINT NOT NULL,
    tenant   TEXT NOT NULL,
    key      TEXT NOT NULL,
    sandbox  TEXT NOT NULL,
    state    BIGINT NOT NULL,
    cause    BIGINT NOT NULL
);
CREATE INDEX events_by_time ON events (at);

CREATE TABLE audit (
    at       BIGINT PRIMARY KEY,
    tenant   TEXT COLLATE "C" NOT NULL,
    token    TEXT NOT NULL,
    peer     TEXT NOT NULL,
    action   TEXT NOT NULL,
    key      TEXT NOT NULL,
    sandbox  TEXT COLLATE "C" NOT NULL,
    id       TEXT NOT NULL,
    detail   TEXT NOT NULL,
    outcome  TEXT,
    ended_at BIGINT,
    ran      BOOLEAN NOT NULL DEFAULT FALSE,
    replica  BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX audit_by_tenant ON audit (tenant, at);
CREATE INDEX audit_open ON audit (at) WHERE outcome IS NULL;

CREATE TABLE secrets (
    tenant     TEXT COLLATE "C" NOT NULL REFERENCES tenants ON DELETE CASCADE,
    name       TEXT NOT NULL,
    key        TEXT NOT NULL,
    host       TEXT NOT NULL,
    header     TEXT NOT NULL,
    sealed     BYTEA NOT NULL,
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (tenant, name, key)
);

CREATE TABLE previews (
    hash       BYTEA PRIMARY KEY,
    id         TEXT NOT NULL,
    sandbox    TEXT COLLATE "C" NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    port       BIGINT NOT NULL,
    token      TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX previews_by_sandbox ON previews (sandbox);

-- What only replicas need.

CREATE SEQUENCE replicas AS INTEGER;

-- Each tenant's request rate, in microseconds. A crash may empty it.
CREATE UNLOGGED TABLE paces (
    tenant     TEXT PRIMARY KEY,
    step       BIGINT NOT NULL,
    paid_until BIGINT NOT NULL
);
