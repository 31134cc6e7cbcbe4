"""Flags that tune a job work by setting its environment variables."""

import argparse
from collections.abc import Callable
from typing import Any

from shoal.runtime.base.settings import read_settings


def sets_variable(variable: str, convert: Callable[[Any], object] = str) -> type[argparse.Action]:
    class SetVariable(argparse.Action):
        def __call__(
            self, _: object, namespace: argparse.Namespace, value: Any, __: str | None = None
        ) -> None:
            text = str(self.const if self.nargs == 0 else convert(value))
            if not text.strip():  # As a variable it would count as unset.
                raise argparse.ArgumentError(self, "it is empty")
            try:
                read_settings({f"SHOAL_{variable}": text})
            except ValueError as error:
                reason = str(error).removeprefix(f"SHOAL_{variable}: ")
                raise argparse.ArgumentError(self, reason) from None
            namespace.variables = namespace.variables | {variable: text}

    return SetVariable
