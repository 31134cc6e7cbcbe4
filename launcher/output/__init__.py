"""Shows what the workers write."""
