"""One rank of `shoal bench jax`: `python -m shoal._bench.jax_job SYSTEM REQUEST`."""

import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

_SAMPLES = 5
_WIDTH, _LAYERS, _BATCH = 1024, 6, 8
_STEPS_BETWEEN_KILLS = 20


class _System:
    """`total` sums a pytree over the ranks, inside a function that `compile` is given."""

    rank: int
    size: int
    total: Callable[[Any], Any]

    def mean(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf / self.size, self.total(tree))

    def compile(self, function: Callable[..., Any], **options: Any) -> Any:
        return jax.jit(function, **options)

    def place(self, tree: Any) -> Any:
        return jax.tree.map(jnp.asarray, tree)

    def fetch(self, array: Any) -> Any:
        return np.asarray(array)


class _Shoal(_System):
    def __init__(self) -> None:
        import shoal.jax as hvd

        hvd.init()
        self.rank, self.size = hvd.rank(), hvd.size()
        self.total = lambda tree: hvd.allreduce(tree, op=hvd.Sum)


class _Mpi(_System):
    def __init__(self) -> None:
        import mpi4jax
        from mpi4py import MPI

        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.total = lambda tree: jax.tree.map(lambda x: mpi4jax.allreduce(x, MPI.SUM), tree)


class _Gloo(_System):
    """Each process's array is its part of a global one."""

    def __init__(self) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(address, self.size, self.rank, coordinator_bind_address=address)
        self._mesh = jax.sharding.Mesh(jax.devices(), "ranks")
        self._parts = jax.sharding.NamedSharding(self._mesh, jax.P("ranks"))
        self.total = lambda tree: jax.lax.psum(tree, "ranks")

    def compile(self, function: Callable[..., Any], **options: Any) -> Any:
        parts = jax.P("ranks")
        mapped = jax.shard_map(
            function, mesh=self._mesh, in_specs=parts, out_specs=parts, check_vma=False
        )
        return jax.jit(mapped, **options)

    def place(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(self._parts, x), tree)

    def fetch(self, array: Any) -> Any:
        return np.asarray(array.addressable_data(0))


def _check(is_right: Any) -> None:
    if not is_right:
        raise RuntimeError("the operation gave a wrong result")


def _allreduce(system: _System, size: int) -> Callable[[], Any]:
    pattern = np.arange(size // 4, dtype=np.float32) % 251
    array, total = system.place(pattern + system.rank), system.compile(system.total)
    expected = pattern * system.size + sum(range(system.size))
    _check(np.array_equal(system.fetch(total(array)), expected))
    return lambda: total(array)


def _model(width: int) -> list[Any]:
    draw = np.random.default_rng(0).standard_normal
    return [
        (draw((width, width), np.float32) / width**0.5, np.zeros(width, np.float32))
        for _ in range(_LAYERS)
    ]


def _loss(params: Any, batch: Any) -> Any:
    for weights, bias in params:
        batch = jnp.tanh(batch @ weights + bias)
    return jnp.mean((batch - 1) ** 2)


def _descend(params: Any, gradients: Any) -> Any:
    return jax.tree.map(lambda value, gradient: value - gradient, params, gradients)


def _train(system: _System, size: int) -> Callable[[], Any]:
    batches = np.random.default_rng(1).standard_normal((system.size, _BATCH, _WIDTH), np.float32)
    step = system.compile(
        lambda params, batch: _descend(params, system.mean(jax.grad(_loss)(params, batch))),
        donate_argnums=0,
    )
    params, batch = system.place(start := _model(_WIDTH)), system.place(batches[system.rank])

    def call() -> Any:
        nonlocal params
        return (params := step(params, batch))

    alone = _descend(start, jax.grad(_loss)(start, batches))
    _check(np.allclose(system.fetch(call()[0][1]), alone[0][1], atol=1e-6))
    return call


def _measure(system: _System, call: Callable[[], Any], seconds: float) -> list[float]:
    """Seconds per call, with a wait for each result, as the mean over the ranks."""
    mean = system.compile(system.mean)

    def agree(value: float) -> float:
        return float(system.fetch(mean(system.place(np.full(1, value, np.float32))))[0])

    def time_batch(calls: int) -> float:
        agree(0)
        started = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(call())
        return agree((time.perf_counter() - started) / calls)

    time_batch(2)
    calls = max(1, int(seconds / _SAMPLES / time_batch(2)))
    return [time_batch(calls) for _ in range(_SAMPLES)]


def _pause_at_kills(kills: int, folder: Path) -> None:
    """Each rank's batch keeps its shape, so the survivors compile nothing."""
    import shoal.jax as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(optax.adam(0.001))
    params, batch = jax.tree.map(jnp.asarray, _model(_WIDTH // 4)), jnp.ones((_BATCH, _WIDTH // 4))
    everyone, note = hvd.size(), folder / "killed at"

    def take_step(params: Any, moments: Any) -> Any:
        updates, moments = optimizer.update(jax.grad(_loss)(params, batch), moments)
        return optax.apply_updates(params, updates), moments

    def train(state: hvd.elastic.JaxState) -> None:
        steps = 0
        while len(state.pauses) < kills:
            if hvd.size() == everyone and (steps, hvd.rank()) == (_STEPS_BETWEEN_KILLS, 1):
                note.write_text(str(time.monotonic()))
                os.kill(os.getpid(), signal.SIGKILL)
            state.trained = jax.block_until_ready(step(*state.trained))
            if hvd.size() < everyone and not steps:
                pause = time.monotonic() - float(note.read_text())
                state.pauses = [*state.pauses, hvd.broadcast_object(pause)]
            steps += 1
            state.step_done()
            time.sleep(0.01)

    step = jax.jit(take_step, donate_argnums=(0, 1))
    state = hvd.elastic.JaxState(trained=(params, optimizer.init(params)), pauses=[])
    hvd.elastic.run(train)(state)
    if hvd.rank() == 0:
        print("figures:", json.dumps([statistics.median(state.pauses), max(state.pauses)]))


def main(name: str, request_text: str) -> None:
    request = json.loads(request_text)
    if name == "kills":
        _pause_at_kills(request["kills"], Path(request["folder"]))
        return
    system = {"shoal": _Shoal, "gloo": _Gloo, "mpi": _Mpi}[name]()
    for case in request["cases"]:
        prepare = _train if case["operation"] == "step" else _allreduce
        samples = _measure(system, prepare(system, case["bytes"]), request["seconds"])
        if system.rank == 0:
            print("samples:", json.dumps(samples), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
