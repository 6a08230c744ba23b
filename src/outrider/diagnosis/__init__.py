"""Facts and logs in; verdicts and metrics out."""

from outrider.diagnosis.attempts import judge, measure

__all__ = ["judge", "measure"]
