"""Benchmarks beside their peers. docs/measurements.md has the figures."""
