"""The interpreter, and the front door for E2B's SDKs."""
