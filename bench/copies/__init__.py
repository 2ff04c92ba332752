"""Forks, snapshots, restores, wakes and backups, by the size of the workspace."""
