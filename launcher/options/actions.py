"""Flags that tune a job work by setting its environment variables."""

import argparse
from collections.abc import Callable
from typing import Any


def sets_variable(variable: str, convert: Callable[[Any], object] = str) -> type[argparse.Action]:
    class SetVariable(argparse.Action):
        def __call__(
            self, _: object, namespace: argparse.Namespace, value: Any, __: str | None = None
        ) -> None:
            text = str(self.const if self.nargs == 0 else convert(value))
            namespace.variables = namespace.variables | {variable: text}

    return SetVariable
