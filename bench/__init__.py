"""Berth's benchmarks. `scripts/bench` sets them up and runs them, and README.md has the method."""
