"""Shoal, a launcher and runtime for distributed training. Import `shoal.torch` or `shoal.numpy`."""

from typing import TYPE_CHECKING

from shoal import _moved as _moved

if TYPE_CHECKING:
    from shoal._run import run
else:

    def __getattr__(name: str) -> object:
        """Every `import torch` imports this package, and should pay for nothing else."""
        if name != "run":
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        from shoal._run import run

        return run


__all__ = ["run"]
