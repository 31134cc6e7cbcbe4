"""Sends each local rank's output where torchrun's flags say, in torchrun's layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shoal.runtime.protocol.stdio import Output, Stream

# Those of each local rank. None stands for all.
Streams = Mapping[int | None, tuple[Stream, ...]]

_LONGEST_LINE = 1 << 20


@dataclass(frozen=True)
class LogSpec:
    # None if nothing is to be written.
    folder: Path | None
    redirects: Streams
    tee: Streams
    # None is all.
    shown: list[range] | None
    # A line with any of these is also copied to a file that all local ranks share.
    filters: Mapping[Stream, list[bytes]]

    def shows(self, output: Output) -> bool:
        if self.shown and not any(output.local_rank in ranks for ranks in self.shown):
            return False
        return _has(self.tee, output) or not _has(self.redirects, output)


class LogFiles:
    def __init__(self, folder: Path, spec: LogSpec) -> None:
        self._folder, self._spec = folder, spec
        self._unfinished: dict[tuple[int, Stream], bytes] = {}

    def write(self, outputs: list[Output]) -> None:
        for output in outputs:
            attempt = self._folder / f"attempt_{output.restarts}"
            if _has(self._spec.tee, output) or _has(self._spec.redirects, output):
                _append(attempt / str(output.local_rank) / f"{output.stream}.log", output.data)
            if self._spec.filters.get(output.stream) and (lines := self._matches(output)):
                _append(attempt / f"filtered_{output.stream}.log", lines)

    def _matches(self, output: Output) -> bytes:
        source, wanted = (output.rank, output.stream), self._spec.filters[output.stream]
        lines = (self._unfinished.pop(source, b"") + output.data).split(b"\n")
        if output.data and len(lines[-1]) < _LONGEST_LINE:
            self._unfinished[source] = lines.pop()
        matches = (line for line in lines if any(each in line for each in wanted))
        return b"".join(b"[%d]:%s\n" % (output.rank, line) for line in matches)


def _has(streams: Streams, output: Output) -> bool:
    return output.stream in streams.get(output.local_rank, streams.get(None, ()))


def _append(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)
