"""Outrider beside the floor and its peers. docs/benchmarks.md gives the method."""
