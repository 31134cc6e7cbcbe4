"""Copies each rank's output into a folder, laid out as horovodrun's."""

from pathlib import Path

from shoal.runtime.protocol.stdio import Output


class OutputFiles:
    def __init__(self, folder: Path, ranks: int) -> None:
        self._folder = folder
        self._digits = len(str(ranks - 1))
        self._begun: set[Path] = set()

    def write(self, outputs: list[Output]) -> None:
        for output in outputs:
            path = self._folder / f"rank.{output.rank:0{self._digits}}" / output.stream
            path.parent.mkdir(exist_ok=True)
            with path.open("ab" if path in self._begun else "wb") as file:
                file.write(output.data)
            self._begun.add(path)
