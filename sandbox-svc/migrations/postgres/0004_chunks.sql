-- How a snapshot is stored: as a tar, as chunks or as a disk.
ALTER TABLE snapshots ADD COLUMN form TEXT NOT NULL DEFAULT 'tar';
-- What it takes besides the room that is charged to other snapshots. Quotas count this.
ALTER TABLE snapshots ADD COLUMN stored_bytes BIGINT NOT NULL DEFAULT 0;
UPDATE snapshots SET stored_bytes = size;
-- A hidden snapshot is the workspace of a sandbox that has not run since it came from a backup.
ALTER TABLE snapshots ADD COLUMN hidden BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX snapshots_of_key ON snapshots (tenant, key, created_at, id);

-- A row is written before its file, and deleted after it.
CREATE TABLE chunks (
    name         TEXT PRIMARY KEY,
    tenant       TEXT NOT NULL,
    hash         TEXT NOT NULL, -- empty if the file is missing or damaged
    stored_bytes BIGINT NOT NULL,
    holder       TEXT NOT NULL  -- the snapshot that is charged for it, or empty once none uses it
);
CREATE INDEX chunks_by_hash ON chunks (tenant, hash);
CREATE INDEX chunks_by_holder ON chunks (holder);

CREATE TABLE chunk_uses (
    chunk    TEXT NOT NULL,
    snapshot TEXT NOT NULL,
    PRIMARY KEY (chunk, snapshot)
);
CREATE INDEX chunk_uses_by_snapshot ON chunk_uses (snapshot);
