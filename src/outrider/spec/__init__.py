"""Read and check what the user asked for, and expand it to frozen jobs."""

from outrider.spec.config import Config, load_config
from outrider.spec.loader import Loaded, LoadOptions, load, load_tables
from outrider.spec.selection import select

__all__ = ["Config", "LoadOptions", "Loaded", "load", "load_config", "load_tables", "select"]
