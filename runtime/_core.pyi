from collections.abc import Callable, Sequence
from typing import Any, ClassVar

MAX_LOCAL_RANKS: int
INSTRUCTION_SET: str

_Finish = Callable[[Any], object] | None

class AbortCause:
    RANK_LEFT: ClassVar[AbortCause]
    RANK_DIED: ClassVar[AbortCause]
    DAEMON_LOST: ClassVar[AbortCause]
    NETWORK_FAILED: ClassVar[AbortCause]
    STALLED: ClassVar[AbortCause]
    MEMBER_LOST: ClassVar[AbortCause]
    def __init__(self, value: int, /) -> None: ...
    def __int__(self) -> int: ...

class Kind:
    ALLREDUCE: ClassVar[Kind]
    BROADCAST: ClassVar[Kind]
    ALLGATHER: ClassVar[Kind]
    BARRIER: ClassVar[Kind]
    def __int__(self) -> int: ...

class Route:
    EAGER: ClassVar[Route]
    STREAMED: ClassVar[Route]
    DELEGATED: ClassVar[Route]
    MISMATCH: ClassVar[Route]
    CONTRIBUTE: ClassVar[Route]
    DELIVER: ClassVar[Route]
    REFUSE: ClassVar[Route]
    def __int__(self) -> int: ...

def create_segment(
    ranks: Sequence[int], job_ranks: int, cores: int, fusion_bytes: int, exchange_bytes: int
) -> int: ...
def combine(dtype: str, op: int, sources: Sequence[object], output: object, /) -> None: ...
def describe_mismatch(
    request: str, first: Sequence[str], first_rank: int, second: Sequence[str], second_rank: int, /
) -> str: ...

class Segment:
    def __init__(self, descriptor: int, /) -> None: ...
    def abort(self, cause: AbortCause, rank: int = -1) -> None: ...
    def abort_reason(self) -> str: ...
    def ending(self) -> tuple[AbortCause, int] | None: ...
    def wait_for_abort(self) -> None: ...
    def holdups(self) -> list[tuple[int, bytes, str, list[int]]]: ...

class Matched:
    def announcement(self) -> tuple[Any, ...]: ...

class Gateway:
    def __init__(self, descriptor: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def take_matched(self) -> list[Matched]: ...
    def append(
        self, route: Route, windows: Sequence[tuple[Matched, int, int, int, int, int, bool]], /
    ) -> int: ...
    def wait_until_run(self, position: int, /) -> None: ...

class Gathered:
    @property
    def rows(self) -> int: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Queue:
    def __init__(self, descriptor: int, local_rank: int, doorbell: int, /) -> None: ...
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
    def delegate(
        self,
        kind: Kind,
        shape: Sequence[int],
        size: int,
        op: int,
        prescale: float,
        postscale: float,
        root: int,
        ticket: int,
        name: str | None,
        alias: str,
        finish: _Finish,
        blocking: bool,
        /,
    ) -> Any: ...
    def next_delegated(self) -> tuple[list[int], bool] | None: ...
    def barrier(self) -> None: ...
    def knows(self, handle: int, /) -> bool: ...
    def poll(self, handle: int, /) -> bool: ...
    def wait(self, handle: int, /) -> Any: ...
    def leave(self) -> None: ...
