-- Every `tenant` column holds an id. A tenant from before there were ids has its name as its id,
-- which is also what its workspaces, snapshots and sealed secrets say.
ALTER TABLE tenants RENAME COLUMN name TO id;
ALTER TABLE tenants ADD COLUMN name TEXT NOT NULL DEFAULT '';
UPDATE tenants SET name = id;

-- The row of a removed tenant stays, so that its id is never used again.
ALTER TABLE tenants ADD COLUMN removed INTEGER NOT NULL DEFAULT 0;
CREATE UNIQUE INDEX tenants_by_name ON tenants (name) WHERE NOT removed;

-- The agent services read these to learn what they must erase.
CREATE TABLE erasures (
    sequence    INTEGER PRIMARY KEY, -- microseconds, made unique
    tenant      TEXT NOT NULL,
    user_digest TEXT NOT NULL,       -- empty for the whole tenant
    request_id  TEXT NOT NULL
) STRICT;
CREATE INDEX erasures_by_user ON erasures (tenant, user_digest);
ALTER TABLE tenants ADD COLUMN last_erasure INTEGER NOT NULL DEFAULT 0;
CREATE INDEX audit_by_key ON audit (tenant, key);

-- The hosts that a tenant had narrowed a key's last sandbox to. The key's next one gets the same.
CREATE TABLE narrowings (
    tenant TEXT NOT NULL,
    key    TEXT NOT NULL,
    hosts  TEXT NOT NULL, -- JSON
    PRIMARY KEY (tenant, key)
) STRICT;

-- What the database was stored in when a service last ran. A copy is stored in something else.
ALTER TABLE heartbeat ADD COLUMN medium TEXT NOT NULL DEFAULT '';
