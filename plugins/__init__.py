"""Shoal, a launcher and runtime for distributed training. Import `shoal.torch` or `shoal.numpy`."""

from shoal._run import run

__all__ = ["run"]
