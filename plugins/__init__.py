"""Shoal, a launcher and runtime for distributed training. Import `shoal.torch` or `shoal.numpy`."""
