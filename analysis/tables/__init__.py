"""Turns what was measured into rows. `schemas` has the columns."""
