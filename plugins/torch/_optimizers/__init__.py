"""Internal: the distributed optimizers. Each is a strategy on the one mechanism in `hooks`."""
