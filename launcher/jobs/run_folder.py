"""The launcher's side of `shoal.run`: it hands out the function and collects the results."""

import argparse
import ctypes
import signal
import sys
from pathlib import Path
from typing import NoReturn

from shoal.runtime.protocol.stdio import Answer, Fetch, Return

FUNCTION = "function"
# Why the job failed, or why its arguments were refused.
FAILURE = "failure"
REFUSAL = "refusal"
PIECE_BYTES = 1 << 20

_PR_SET_PDEATHSIG = 1


class AdoptFolder(argparse.Action):
    """The first flag from `shoal.run`. It ties the launcher to its caller, who gets any refusal."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: object,
        _: str | None = None,
    ) -> None:
        namespace.run_folder = folder = Path(str(value))
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)

        def refuse(message: str) -> NoReturn:
            (folder / REFUSAL).write_text(message, errors="replace")
            sys.exit(2)

        parser.error = refuse  # type: ignore[method-assign]


def result_file(folder: Path, rank: int) -> Path:
    return folder / f"result.{rank}"


def answer(folder: Path, request: Fetch | Return) -> Answer:
    if isinstance(request, Return):
        with result_file(folder, request.final_rank).open(
            "ab" if request.offset else "wb"
        ) as result:
            result.write(request.data)
        return Answer(request.rank, b"")
    with (folder / FUNCTION).open("rb") as function:
        function.seek(request.offset)
        return Answer(request.rank, function.read(PIECE_BYTES))
