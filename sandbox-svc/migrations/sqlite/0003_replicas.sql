-- Which run of the service looks after the row. Another takes it over once that has ended.
ALTER TABLE spare_units ADD COLUMN replica INTEGER NOT NULL DEFAULT 0;
ALTER TABLE audit ADD COLUMN replica INTEGER NOT NULL DEFAULT 0;

-- Whether the last test of the NetworkPolicy passed.
ALTER TABLE heartbeat ADD COLUMN isolated INTEGER NOT NULL DEFAULT 0;
