"""The agent harness beside Deep Agents, on one scripted model server."""
