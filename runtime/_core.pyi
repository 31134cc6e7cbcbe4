from collections.abc import Callable, Sequence
from typing import Any, ClassVar

MAX_LOCAL_RANKS: int
INSTRUCTION_SET: str

_Finish = Callable[[Any], object] | None

class AbortCause:
    RANK_LEFT: ClassVar[AbortCause]
    RANK_DIED: ClassVar[AbortCause]
    DAEMON_LOST: ClassVar[AbortCause]

def create_segment(ranks: Sequence[int], cores: int, fusion_bytes: int | None = None) -> int: ...

class Segment:
    def __init__(self, descriptor: int, /) -> None: ...
    def abort(self, cause: AbortCause, rank: int = -1) -> None: ...
    def culprit(self) -> int | None: ...
    def holdups(self) -> list[tuple[int, str, list[int]]]: ...

class Gathered:
    @property
    def rows(self) -> int: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Queue:
    def __init__(self, descriptor: int, local_rank: int, /) -> None: ...
    @property
    def segment(self) -> Segment: ...
    def allreduce(
        self,
        source: object,
        target: object,
        op: int,
        prescale: float,
        postscale: float,
        name: str | None,
        alias: str | None,
        finish: _Finish,
        blocking: bool,
        /,
    ) -> Any: ...
    def broadcast(
        self,
        source: object,
        target: object,
        root: int,
        name: str | None,
        alias: str | None,
        finish: _Finish,
        blocking: bool,
        /,
    ) -> Any: ...
    def allgather(
        self,
        source: object,
        name: str | None,
        alias: str | None,
        finish: _Finish,
        blocking: bool,
        /,
    ) -> Any: ...
    def barrier(self) -> None: ...
    def knows(self, handle: int, /) -> bool: ...
    def poll(self, handle: int, /) -> bool: ...
    def wait(self, handle: int, /) -> Any: ...
    def leave(self) -> None: ...
