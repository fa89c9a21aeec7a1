"""Names for an SAE's concepts, and tests of those names."""
