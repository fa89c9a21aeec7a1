"""Training an SAE."""
