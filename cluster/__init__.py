"""Stages, actors, placement and resume. No other package imports Ray."""
