"""Under Horovod's module name."""

from shoal._run import run

__all__ = ["run"]
