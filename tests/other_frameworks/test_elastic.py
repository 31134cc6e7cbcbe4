"""NumPy, JAX and Keras through kills, joins, drains and stops."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

from other_frameworks import scripts
from support.ranks import logical_nodes

CASES = {
    "numpy": (scripts.NUMPY, None),
    "jax": (scripts.JAX, None),
    **{f"keras-{each}": (scripts.KERAS, each) for each in ("jax", "torch", "tensorflow")},
}
QUICK = ("numpy",)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "case",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in CASES],
)
def test_the_weights_are_those_of_one_undisturbed_process(jobs, training, case):
    source, backend = CASES[case]

    def launch(slots):
        flags = ["--min-np=1", "-H", logical_nodes(slots), "--state-dir=state"]
        flags += ["--blacklist-cooldown-range", "1000", "1000"]
        return jobs.launch(sum(slots), source, *flags, env={"KERAS_BACKEND": backend})

    job = launch([2, 1])
    training.wait_for_steps(job, 3, count=10)
    survivors = {training.member(job, rank)[0] for rank in (0, 2)}
    (jobs.folder / "die 1").touch()
    job.wait_for("training on 2 ranks after a fault, from the survivors' step")
    job.wait_for("training on 3 ranks after a replacement")
    training.wait_for_steps(job, 3)
    assert survivors < {training.member(job, rank)[0] for rank in range(3)}
    os.kill(training.member(job, 2)[1], signal.SIGTERM)
    job.wait_for("has been drained")
    training.wait_for_steps(job, 2)
    job.process.terminate()
    assert job.wait() == 75, job.stderr
    assert "exited with" not in job.stderr, job.stderr

    saved, job = training.steps()[-1][0], launch([1, 1])
    training.wait_for_steps(job, 2)
    assert training.entries(job)[0][-1] >= saved
    training.finish(job, size=2)
    assert training.repeated_steps() == 0


def test_a_program_that_was_compiled_ahead_for_another_size_is_refused(jobs):
    source = """
        import jax, jax.numpy as jnp, shoal.jax as hvd
        hvd.init()
        gather = jax.jit(hvd.allgather).lower(jnp.ones(1)).compile()

        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 1:
                os.kill(os.getpid(), 9)
            gather(jnp.ones(1)).block_until_ready()

        try:
            train(hvd.elastic.JaxState())
        except jax.errors.JaxRuntimeError as error:
            print(error, flush=True)
            signal.pause()
    """
    job = jobs.launch(2, source, "--min-np=1")
    job.wait_for("allgather was compiled for 2 ranks, and there are now 1")
    job.kill()
    job.wait_until_gone()


@pytest.mark.slow
def test_decentralized_trees_keep_their_values_and_a_newcomer_gets_their_mean(jobs):
    source = """
        import jax, jax.numpy as jnp, torch, shoal.jax as hvd
        hvd.init()
        state = hvd.elastic.JaxState(
            own={"w": jnp.zeros(20_000)}, key=jax.random.key(hvd.rank()), steps=0,
            narrow=jnp.full(40_000, hvd.rank() + 1, jnp.bfloat16),
        )
        state.decentralize("own")
        state.keep_per_rank("key")

        @jax.jit
        def step(own, key, value):
            work = jnp.linalg.matrix_power(jnp.eye(64), 9)[0, 0]
            nothing = 0 * hvd.neighbor_allreduce(own)["w"] * work
            return {"w": nothing + value}, jax.random.fold_in(key, 0)

        @hvd.elastic.run
        def train(state):
            print(f"size {hvd.size()} has {state.own['w'][-1]} {state.narrow[-1]}")
            value = state.own["w"][0] if state.steps else 10.0 * (hvd.rank() + 1)
            while hvd.size() < 3 or not hvd.broadcast_object(os.path.exists("killed")):
                state.own, state.key = step(state.own, state.key, value)
                state.steps += 1
                state.step_done()
                if (state.steps, hvd.rank()) == (5, 2) and not os.path.exists("killed"):
                    hvd.broadcast_object(False)
                    open("killed", "w").close()
                    os.kill(os.getpid(), 9)
                time.sleep(0.01)

        train(state)
        assert jax.random.uniform(state.key) > 0
    """
    job = jobs.launch(3, source, "--min-np=1").succeed()
    last = sorted(line[-1] for line in map(job.lines, range(3)))
    assert last == [f"size 3 has {value}.0 1.0" for value in (10, 15, 20)], job.stdout


@pytest.mark.parametrize("kind", ["jax", pytest.param("keras", marks=pytest.mark.slow)])
def test_a_stored_snapshot_still_opens(jobs, kind):
    here = Path(__file__).parent
    shutil.copytree(here / f"snapshot_{kind}", jobs.folder / "state")
    command = ["launch", "-np=1", "--state-dir=state", "python", here / "stored_script.py", kind]
    jobs.start(*command).succeed()


def test_a_pytree_is_exported_with_its_dtypes(jobs):
    stored = Path(__file__).parent / "snapshot_jax"
    jobs.start("shoal", "export", stored, "--attribute=tree", "-o", "tree.safetensors").succeed()
    tree = safetensors.torch.load_file(jobs.folder / "tree.safetensors")
    assert (tree["0.w"].dtype, tree["0.w"].tolist()) == (torch.bfloat16, [[7] * 3] * 2)
    assert (tree["0.b"].dtype, tree["0.b"].tolist()) == (torch.uint32, [7, 7])
    assert tree["3"].item() == 3.5
