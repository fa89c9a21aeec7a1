"""Editing a concept inside the model, and measuring the effect."""
