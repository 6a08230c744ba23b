"""Turning NVIDIA cloudai's system, test and scenario files into a scenario."""

from outrider.spec.cloudai.convert import Imported, convert

__all__ = ["Imported", "convert"]
