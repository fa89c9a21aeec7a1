"""Corpus readers, and the run folder on any fsspec URL."""

from chiscope.store.run import Run

__all__ = ["Run"]
