"""Where concepts come from, what they do, and what they are called."""
