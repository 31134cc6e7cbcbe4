"""Internal: the workers that `shoal bench` starts."""
