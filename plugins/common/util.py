"""A helper that BlueFog's scripts import."""

import contextlib
import os
from collections.abc import Iterator

__all__ = ["env"]


@contextlib.contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Sets environment variables for the block. Those given as None are left alone."""
    given = {name: value for name, value in variables.items() if value is not None}
    earlier = {name: os.environ.get(name) for name in given}
    try:
        os.environ.update(given)
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
