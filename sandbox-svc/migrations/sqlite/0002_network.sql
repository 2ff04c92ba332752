CREATE TABLE secrets (
    tenant     TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    name       TEXT NOT NULL,
    key        TEXT NOT NULL, -- empty for the whole tenant
    host       TEXT NOT NULL,
    header     TEXT NOT NULL,
    sealed     BLOB NOT NULL, -- a nonce, then AES-256-GCM over the value, bound to the columns above
    updated_at INTEGER NOT NULL,
    PRIMARY KEY (tenant, name, key)
) STRICT;

CREATE TABLE previews (
    hash       BLOB PRIMARY KEY, -- SHA-256 of the URL's first label
    id         TEXT NOT NULL,
    sandbox    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    port       INTEGER NOT NULL,
    token      TEXT NOT NULL,    -- the id of the token that made it
    expires_at INTEGER NOT NULL
) STRICT;
CREATE INDEX previews_by_sandbox ON previews (sandbox);
