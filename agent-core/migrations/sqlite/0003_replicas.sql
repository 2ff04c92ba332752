-- `replica` does the thread's work, and `restores` says that a rewind has claimed its sandbox.
ALTER TABLE served ADD COLUMN replica INTEGER NOT NULL DEFAULT 0;
ALTER TABLE served ADD COLUMN restores INTEGER NOT NULL DEFAULT 0;
UPDATE served SET restores = 1 WHERE has_work AND json_extract(record, '$.rewinding.snapshot') IS NOT NULL;
