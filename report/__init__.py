"""The HTML report, built from a run's tables alone."""
