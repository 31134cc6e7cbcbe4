"""Guards torchdata's StatefulDataLoader over a stream, whose state cannot follow a resize."""

import re
import sys
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shoal._collectives import session

_SIZE = "shoal_size"
_RANK_WORDS = re.compile(r"(^|_)(rank|world|replicas|distributed)($|_)", re.IGNORECASE)
_CURE = (
    "Give all of the stream's shards to elastic.GlobalBatchStream, which uses each sample exactly "
    "once at any size"
)
_has_warned = False


def reads_a_stream(value: object) -> bool:
    return isinstance(value, DataLoader) and isinstance(value.dataset, IterableDataset)


def capture(loader: Any) -> dict[str, Any]:
    global _has_warned
    state: dict[str, Any] = loader.state_dict()
    if not session.is_initialized():
        return state
    if not _has_warned and session.size() > 1 and session.rank() == 0:
        _has_warned = True
        print(
            f"shoal: all ranks resume the state's {type(loader).__name__} from one rank's place. "
            f"If its stream is split by rank, that can repeat or skip samples. {_CURE}",
            file=sys.stderr,
        )
    return state | {_SIZE: session.size()}


def install(loader: Any, captured: dict[str, Any]) -> None:
    state = dict(captured)
    size = state.pop(_SIZE, None)
    if size and size != session.size() and _is_midway(state) and _is_split(loader.dataset):
        raise ValueError(
            f"its stream is split by rank, and was being read by {size} ranks, so it cannot go on "
            f"with {session.size()}. {_CURE}"
        )
    loader.load_state_dict(state)


def _is_midway(state: dict[str, Any]) -> bool:
    counts = [state.get("_num_yielded"), state.get("_steps_since_snapshot")]
    counts.append(state.get("_snapshot", {}).get("_snapshot_step"))
    return any(counts) and not state.get("_iterator_finished")


def _is_split(dataset: object) -> bool:
    """No dataset declares it, so this goes by the names that it and its methods use."""
    words = [name for name, value in vars(dataset).items() if value is not None]
    for kind in type(dataset).__mro__:
        if kind.__module__.partition(".")[0] not in ("torch", "datasets"):
            for code in (
                each.__code__ for each in vars(kind).values() if hasattr(each, "__code__")
            ):
                words += [*code.co_names, *code.co_varnames, *code.co_freevars]
    return any(map(_RANK_WORDS.search, words))
