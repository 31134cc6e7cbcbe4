"""An embedding whose rows lie on the servers."""

import functools
import math
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from shoal._collectives import naming, session
from shoal._collectives.team import Team
from shoal._tables import keeping, servers
from shoal._tables.servers import Array, Batch
from shoal.runtime.protocol.tables import Spec
from shoal.torch import _internals
from shoal.torch.ps._rows import Push, Rows, merge, push_mean, summed
from shoal.torch.ps._rules import rule_for

MAX_NAME_BYTES = 200
_DTYPES: dict[torch.dtype, Any] = {torch.float32: "float32", torch.float64: "float64"}
_ID_DTYPES = (torch.int64, torch.int32)
_alive: "weakref.WeakSet[Embedding]" = weakref.WeakSet()


class Embedding(nn.Module):
    """Maps any int64 id to a row, which starts uniform within `init_range` of zero.

    Those values depend only on the id, `seed` and `name`. Embeddings of one name share a table, on
    any rank; without one they are numbered as they are made. The table stays in host memory, and
    the output goes to the module's device.
    """

    def __init__(
        self,
        embedding_dim: int,
        name: str | None = None,
        *,
        seed: int = 0,
        init_range: float = 0.05,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if not isinstance(embedding_dim, int) or embedding_dim < 1:
            raise ValueError(
                f"embedding_dim must be a whole number above zero, not {embedding_dim!r}"
            )
        if dtype not in _DTYPES or not 0 <= init_range < math.inf:
            raise ValueError("a table needs float32 or float64, and an init_range of zero or more")
        if name is not None and not (
            isinstance(name, str) and 0 < len(name.encode()) <= MAX_NAME_BYTES
        ):
            raise ValueError(
                f"name must be text of 1 to {MAX_NAME_BYTES} bytes, not {name!r}; "
                "the table needs no number of rows"
            )
        self.embedding_dim = embedding_dim
        self.name = name or f"embedding{naming.count_use('(embedding)') - 1}"
        stream = (seed % 2**32) << 32 | zlib.crc32(self.name.encode())
        self._spec = Spec(self.name, _DTYPES[dtype], embedding_dim, stream, float(init_range))
        # Stands for the table in an optimizer's groups, and follows the module's device and dtype.
        self.anchor = nn.Parameter(torch.empty(0, dtype=dtype))
        # Those that an ordinary optimizer has made.
        self.updates: Tensor
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._gradients: list[Rows] = []
        # An optimizer may keep rows in the worker.
        self._read: Callable[[Batch], Array] | None = None
        _alive.add(self)
        keeping.users.add(self)
        _follow_ordinary_optimizers()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_gradients": [], "_read": None}

    @_internals.never_compiled
    def forward(self, ids: Tensor) -> Tensor:
        if self.anchor.grad is None and not _internals.is_in_backward():
            self._forget()  # `zero_grad` has been called.
        batch = servers.current().sort(self._spec, _as_array(ids))
        rows = self._read(batch) if self._read else servers.current().read(self._spec, batch)
        output: Tensor = _Lookup.apply(self.anchor, self, batch, rows)  # type: ignore[no-untyped-call]
        return output.view(*ids.shape, self.embedding_dim)

    def assign(self, ids: Tensor, rows: Tensor) -> None:
        """Overwrites rows on the servers, as with pretrained ones. One rank is enough."""
        if rows.shape != (*ids.shape, self.embedding_dim):
            shapes = (
                f"{tuple(ids.shape)} need rows of {self.embedding_dim}, not {tuple(rows.shape)}"
            )
            raise ValueError(f"ids of shape {shapes}")
        servers.current().write(self._spec, _as_array(ids), self._to_table(rows))

    def ids(self) -> Tensor:
        """Those of the rows that have been updated or assigned, in order."""
        return torch.from_numpy(servers.current().all_ids(self._spec))

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, name={self.name!r}"

    def _to_table(self, rows: Tensor) -> Array:
        on_host = rows.detach().to("cpu", getattr(torch, self._spec.dtype))
        return on_host.reshape(-1, self.embedding_dim).contiguous().numpy()

    def _flush(self) -> None:
        pass

    _refresh = _publish = _flush

    def _forget(self) -> None:
        self._gradients = []


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, anchor: Tensor, embedding: Embedding, batch: Batch, rows: Array
    ) -> Tensor:
        context.embedding, context.batch = embedding, batch
        places = torch.from_numpy(batch.places).to(anchor.device)
        return torch.from_numpy(rows).to(anchor).index_select(0, places)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        embedding = context.embedding
        embedding._gradients.append(summed(context.batch, embedding._to_table(gradient)))
        return gradient.new_empty(0), None, None, None


def take_gradients(embeddings: list[Embedding]) -> Rows:
    """Of embeddings that share a table."""
    parts = [
        part for each in embeddings if each.anchor.grad is not None for part in each._gradients
    ]
    for each in embeddings:
        each._forget()
    return merge(embeddings[0]._spec, parts)


def embeddings_in(parameters: list[Tensor]) -> list[list[Embedding]]:
    """By table, in the parameters' order. Frozen ones are left out."""
    by_anchor: dict[Tensor, Embedding] = {
        each.anchor: each for each in _alive if each.anchor.requires_grad
    }
    by_name: dict[str, list[Embedding]] = {}
    for embedding in (by_anchor[each] for each in parameters if each in by_anchor):
        by_name.setdefault(embedding.name, []).append(embedding)
    return list(by_name.values())


@functools.cache
def _follow_ordinary_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, arguments: object, options: object) -> None:
    """Any other optimizer that has an embedding's anchor updates its table synchronously."""
    pushes = []
    groups = [] if hasattr(optimizer, "_mode") else optimizer.param_groups
    # A sharded optimizer's groups have shards in place of their parameters.
    members = getattr(optimizer, "_members", [group["params"] for group in groups])
    for group, parameters in zip(groups, members, strict=True):
        for sharing in embeddings_in(parameters):
            sharing[0].updates += 1
            rule = rule_for(optimizer, group, float(sharing[0].updates), is_sparse=True)
            pushes.append(Push(sharing[0]._spec, take_gradients(sharing), rule))
    if pushes:
        push_mean(Team(range(session.size()), "tables"), pushes)


def _as_array(ids: Tensor) -> Array:
    if not isinstance(ids, Tensor) or ids.dtype not in _ID_DTYPES:
        raise TypeError(
            f"ids must be a tensor of int64 or int32, not {getattr(ids, 'dtype', type(ids))}"
        )
    return ids.to("cpu", torch.int64).reshape(-1).contiguous().numpy()
