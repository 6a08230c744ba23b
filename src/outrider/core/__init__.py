"""Decide: events in, records and commands out. No I/O, clock, randomness or back-end names."""

from outrider.core.engine import Core

__all__ = ["Core"]
