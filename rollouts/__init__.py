"""Text that a model writes unprompted: sampling engines, and rollout shards."""
