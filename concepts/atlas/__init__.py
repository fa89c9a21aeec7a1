"""A readable library of concepts, built from a corpus."""
