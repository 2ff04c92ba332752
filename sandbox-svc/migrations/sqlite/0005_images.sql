-- The image whose changes a snapshot holds, as JSON. It is empty for a snapshot of the durable folders alone.
ALTER TABLE snapshots ADD COLUMN image TEXT NOT NULL DEFAULT '';
