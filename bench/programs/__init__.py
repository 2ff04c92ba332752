"""Everyday programs under runc and under gVisor."""
