"""Berth beside other sandboxes, each driven through the Deep Agents backend interface."""
