"""JAX's collectives, inside and outside `jit`."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.interpreters import mlir

import shoal.jax as sj
from shoal.jax import _primitive
from support.ranks import on_ranks

# Naming the engine gives these tests a job of their own, in which nothing forks.
on_three = on_ranks("1+2 gloo")
both_ways = pytest.mark.parametrize("is_jitted", [False, True])
OPERATIONS = {
    "average": (sj.allreduce, lambda x: jax.lax.pmean(x, "ranks")),
    "sum": (
        functools.partial(sj.allreduce, op=sj.Sum, prescale_factor=2, postscale_factor=3),
        lambda x: 6 * jax.lax.psum(x, "ranks"),
    ),
    "broadcast": (lambda x: sj.broadcast(x, 1), lambda x: jax.lax.all_gather(x, "ranks")[1]),
    "allgather": (sj.allgather, lambda x: jax.lax.all_gather(x, "ranks", tiled=True)),
    "reducescatter": (
        sj.reducescatter,
        lambda x: jax.lax.psum_scatter(x, "ranks", tiled=True) / 3,
    ),
    "alltoall": (sj.alltoall, lambda x: jax.lax.all_to_all(x, "ranks", 0, 0, tiled=True)),
    "neighbors": (
        lambda x: sj.neighbor_allreduce(
            x, 0.25, {(sj.rank() - 1) % 3: 1.5}, {(sj.rank() + 1) % 3: 0.5}
        ),
        lambda x: 0.25 * x + 0.75 * jax.lax.ppermute(x, "ranks", [(0, 1), (1, 2), (2, 0)]),
    ),
}


def everyones(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=(3, *shape)), jnp.float32)


def assert_same(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(
            *(np.asarray(each, complex) for each in (ours, theirs)), tolerance, tolerance
        )


def compiled(function, is_jitted=True):
    return jax.jit(function) if is_jitted else function


@both_ways
@on_three
def test_values_and_derivatives_are_those_of_jaxs_own_collectives(is_jitted):
    inputs, tangents, rank = everyones(6, 2), everyones(6, 2, seed=1), sj.rank()
    for ours, theirs in OPERATIONS.values():
        together = jax.vmap(theirs, axis_name="ranks")

        def loss(x, weight, operation=ours):
            return jnp.sum(jnp.sin(operation(x * x)) * weight)

        def total(x, operation=together):
            return jnp.sum(jnp.sin(operation(x * x)) * jnp.arange(1.0, 4)[:, None, None])

        def pushed(x, tangent, operation=ours):
            return jax.jvp(operation, (x,), (tangent,))

        expected = tuple(each[rank] for each in jax.jvp(together, (inputs,), (tangents,)))
        assert_same(compiled(pushed, is_jitted)(inputs[rank], tangents[rank]), expected)
        gradient = compiled(jax.grad(loss), is_jitted)(inputs[rank], rank + 1.0)
        assert_same(gradient, jax.grad(total)(inputs)[rank], 1e-4)


@on_three
def test_vmap_on_any_axis_gives_what_a_loop_does():
    batch = everyones(3, 4, 2)[sj.rank()]
    for ours, _ in OPERATIONS.values():
        expected = jnp.stack([ours(batch[:, index]) for index in range(4)])
        assert_same(jax.jit(jax.vmap(ours, in_axes=1))(batch), expected)
    partly = jax.vmap(lambda x: sj.allgather({"each": x, "all": jnp.float32(sj.rank())}))
    result = partly(jnp.arange(2.0) + 10 * sj.rank())
    assert result["each"].tolist() == [[0, 10, 20], [1, 11, 21]]
    assert result["all"].tolist() == [[0, 1, 2]] * 2


@both_ways
@on_three
def test_pytrees_of_every_dtype_and_size(is_jitted):
    dtypes = ["int8", "uint8", "int32", "uint32", "float16", "bfloat16", "float32", "complex64"]

    def tree(value):
        arrays = {name: jnp.full((3, 2), value, name) for name in dtypes}
        return arrays, [jnp.full(1_200_000, value, "float32"), jnp.zeros((0, 3)), None]

    def run(own, key, small):
        moved = sj.broadcast((key, small, 7 + sj.rank()), 2)
        return sj.allreduce(own, op=sj.Sum), sj.allreduce(own[1], op=sj.Max), moved

    rank = sj.rank()
    summed, highest, (key, small, number) = compiled(run, is_jitted)(
        tree(rank), jax.random.key(rank), jnp.full(2, rank, jnp.float8_e4m3fn)
    )
    assert_same((summed, highest), (tree(3), tree(2)[1]), 0)
    assert (key, small.tolist(), number) == (jax.random.key(2), [2, 2], 9)


@on_three
def test_calls_keep_their_order_though_nothing_links_them_and_programs_differ():
    rank = sj.rank()

    @jax.jit
    def program(x, work):
        # Each rank's compiler would rather begin with another call.
        late = [jnp.linalg.matrix_power(work, 9 * (n == rank)).sum() * 0 for n in range(3)]
        results = [sj.allreduce(x * 10**n + late[n], op=sj.Sum) for n in range(3)]
        sj.allreduce(x)  # No rank uses this, and only one the next.
        last = sj.allreduce(x + 1, op=sj.Sum)
        looped, _ = jax.lax.scan(lambda c, _: (sj.allreduce(c, op=sj.Sum), None), x, length=2)
        chosen = jax.lax.cond(x > 0, jax.checkpoint(sj.allreduce), lambda each: each, x)
        return [*results, looped, chosen, last if rank == 0 else 6.0]

    queued = [program(jnp.float32(1), jnp.eye(100 + 50 * rank)) for _ in range(20)]
    assert sj.allreduce(jnp.float32(rank)) == 1
    assert np.array(queued).tolist() == [[3, 30, 300, 9, 1, 6]] * 20


@on_three
def test_the_way_through_host_memory_gives_the_same():
    """It is a GPU's way, and the CPU can take it too."""
    own = {"a": everyones(6, 2)[sj.rank()], "b": jnp.full(3, sj.rank(), jnp.bfloat16)}
    expected = [jax.jit(ours)(own) for ours, _ in OPERATIONS.values()]
    register = functools.partial(mlir.register_lowering, _primitive.collective_p, platform="cpu")
    register(_primitive.lower_through_host, cacheable=False)
    try:
        program = jax.jit(lambda x: [ours(x) for ours, _ in OPERATIONS.values()])
        assert "callback" in program.lower(own).as_text()
        assert_same(program(own), expected, 0)
    finally:
        register(_primitive._lower_for_cpu, cacheable=False)
    with pytest.raises(NotImplementedError, match="need a CPU or GPU, not tpu"):
        jax.jit(sj.allreduce).trace(own).lower(lowering_platforms=("tpu",))


@on_three
def test_process_sets_and_the_topology():
    pair, value = sj.add_process_set([0, 2]), jnp.full(2, float(sj.rank()))
    if pair.included():
        program = jax.jit(
            lambda x: [
                sj.allreduce(x, process_set=pair),
                sj.broadcast(x, 2, process_set=pair),
                sj.allgather(x, process_set=pair),
            ]
        )
        assert [each.tolist() for each in program(value)] == [[1, 1], [2, 2], [0, 0, 2, 2]]
    sj.remove_process_set(pair)
    average = jax.jit(sj.neighbor_allreduce)
    assert average(value)[0] == pytest.approx(1)
    sj.set_topology(sj.RingGraph(3, connect_style=2))
    assert average(value)[0] == (sj.rank() + (sj.rank() - 1) % 3) / 2
    sj.set_topology()


@both_ways
@on_three
def test_ranks_whose_pytrees_differ_are_told_where(is_jitted):
    one, is_odd = jnp.ones(2), sj.rank() == 2
    error = jax.errors.JaxRuntimeError if is_jitted else sj.MismatchError
    cases = [
        ({"a": one, "b": one}, r"rank 0 has no further array where rank 2 has \['b'\] of float32"),
        ({"c": one}, r"rank 0 has \['a'\] of float32\[2\] where rank 2 has \['c'\]"),
        ({"a": one.astype("int32")}, r"where rank 2 has \['a'\] of int32\[2\]"),
    ]
    for operation in (sj.allreduce, sj.allgather):
        for odd, message in cases:
            with pytest.raises(error, match=message):
                jax.block_until_ready(compiled(operation, is_jitted)(odd if is_odd else {"a": one}))
    with pytest.raises(error, match=r"rank 0 calls allreduce .* but rank 2 calls broadcast"):
        compiled(lambda x: sj.broadcast(x, 0) if is_odd else sj.allreduce(x), is_jitted)(one)
    with pytest.raises(error, match="a neighbour's arrays differ"):
        compiled(sj.neighbor_allreduce, is_jitted)([one] * (1 + is_odd))
    assert sj.allreduce(one).tolist() == [1, 1]


@on_three
def test_bad_operands_are_named():
    for error, message, call in [
        (TypeError, r"\['name'\] is a str", lambda: sj.allreduce({"name": "text"})),
        (TypeError, "not support float8_e5m2", lambda: sj.allreduce(jnp.ones(1, "float8_e5m2"))),
        (TypeError, "not support int4", lambda: sj.broadcast(jnp.ones(1, "int4"), 0)),
        (TypeError, "not support key", lambda: sj.allreduce(jax.random.key(0))),
        (TypeError, "needs floating-point", lambda: sj.neighbor_allreduce(jnp.arange(2))),
        (ValueError, r"of shape \(4,\), among 3", lambda: sj.alltoall(jnp.ones(4))),
        (ValueError, "root_rank is 3", lambda: sj.broadcast(1.0, 3)),
        (TypeError, "Optax transformation", lambda: sj.DistributedOptimizer(optax.adam)),
        (
            NotImplementedError,
            "has a derivative",
            lambda: jax.grad(functools.partial(sj.allreduce, op=sj.Max))(1.0),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


@on_three
def test_training_gives_the_weights_of_one_process():
    data, plain = everyones(20, 4, 5), optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.01))

    def start(seed):
        return {"w": everyones(5, 8, seed=seed)[0], "v": everyones(8, seed=seed)[0]}

    def train(optimizer, params, batches):
        @jax.jit
        def step(params, state, batch):
            loss = lambda p: jnp.mean((jnp.tanh(batch @ p["w"]) @ p["v"] - 1) ** 2)  # noqa: E731
            updates, state = optimizer.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        state = optimizer.init(params)
        for batch in batches:
            params, state = step(params, state, batch)
        return params, state

    shared = sj.broadcast_parameters(start(sj.rank()))
    assert_same(
        train(sj.DistributedOptimizer(plain), shared, data[sj.rank()]),
        train(plain, start(0), jnp.concatenate(list(data), axis=1)),
    )


@pytest.mark.parametrize("plugin", ["jax", "keras"])
def test_a_missing_framework_is_named(jobs, plugin):
    source = f"import sys; sys.modules['{plugin}'] = None; import shoal.{plugin}"
    job = jobs.start("python", "-c", source)
    assert job.wait() == 1
    assert f"shoal.{plugin} needs {plugin}, which is not installed" in job.stderr


@pytest.mark.slow
def test_the_benchmark_checks_its_results_and_times_a_kill(jobs):
    flags = ["--sizes=4K", "--rounds=1", "--seconds=0", "--kills=1", "--peers=gloo", "--json"]
    figures = json.loads(jobs.start("shoal", "bench", "jax", *flags).succeed().stdout)
    assert [list(each["speedup"]) for each in figures["results"]] == [["gloo"]] * 2
    assert 0 < figures["kill_seconds"][0] <= figures["kill_seconds"][1]
