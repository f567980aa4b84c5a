"""Text to token files, as a job of the runner."""

from rowfeed._jobs.tokenize.job import tokenize

__all__ = ["tokenize"]
