"""Searching a user's memory by meaning."""
