"""DiLoCoOptimizer in a job of fixed size."""

import copy
import io
import re
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import shoal.torch as hvd
from regions import reference
from regions.reference import build, flat, inner, loss_of, rows
from shoal._collectives import session
from shoal.torch._diloco.plan import Standing, Status, plan, replicas_in
from support.jobs import CHECKOUT
from support.ranks import on_ranks

CODECS = {32: hvd.Compression.none, 8: hvd.Compression.int8, 4: hvd.Compression.int4}


def train(model, optimizer, steps, before_step=lambda step: None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, rows(step, hvd.rank())).backward()
        before_step(step)
        optimizer.step()


def shared_in(model, optimizer):
    with optimizer.shared_weights():
        return flat(model.parameters())


def assert_alike(weights):
    assert all(each.equal(weights) for each in hvd.allgather(weights[None]))


@on_ranks(1, 3)
def test_one_replica_with_a_plain_outer_step_is_the_inner_optimizer():
    model, plain = build(), build()
    settings = {"outer_lr": 1, "outer_momentum": 0, "compression": hvd.Compression.none}
    optimizer = hvd.DiLoCoOptimizer(torch.optim.Adam(model.parameters()), model, 4, **settings)
    assert isinstance(optimizer, torch.optim.Adam)
    train(model, optimizer, range(14))
    train(plain, hvd.DistributedOptimizer(torch.optim.Adam(plain.parameters())), range(14))
    assert flat(model.parameters()).equal(flat(plain.parameters()))


@pytest.mark.parametrize(
    ("bits", "fragments", "delay", "lr", "momentum", "labels"),
    [
        (32, 1, 0, 1, 0, None),  # Local SGD.
        (32, 3, 2, 0.7, 0.9, None),
        (8, 2, 6, 0.5, 0.5, [0, 1, 2]),
        (4, 3, 1, 0.7, 0.6, ["east", "west", "east"]),
        (4, 6, 0, 0.7, 0.6, [0, 1, 2]),
    ],
)
@on_ranks("2+1")
def test_it_matches_one_process(bits, fragments, delay, lr, momentum, labels):
    model = build(seed=hvd.rank())  # All start from rank 0's weights.
    settings = {"fragments": fragments, "delay": delay, "outer_lr": lr, "outer_momentum": momentum}
    label = labels and labels[hvd.rank()]
    optimizer = hvd.DiLoCoOptimizer(
        inner(model), model, 6, replica=label, compression=CODECS[bits], **settings
    )
    hvd.broadcast_parameters(model.state_dict(), 0)
    start = flat(model.parameters())
    train(model, optimizer, range(1, 21), lambda _: optimizer.count_samples(1 + hvd.rank() ** 2))

    labels = labels or [0, 0, 1]
    replicas = [[r for r in range(3) if labels[r] == each] for each in dict.fromkeys(labels)]
    numbers = {each: number for number, each in enumerate(model.parameters())}
    parts = [[numbers[p] for p in each.parameters] for each in optimizer._replica.fragments]
    how = (20, 6, delay, lr, momentum, bits, lambda rank: 1 + rank**2)
    own, shared = reference.train(replicas, parts, *how)
    own = next(w for w, ranks in zip(own, replicas, strict=True) if hvd.rank() in ranks)
    # A value on the edge between two codes may round either way.
    tolerance = (1e-5 if bits == 32 else 2e-3) * (shared - start).norm()
    assert (flat(model.parameters()) - own).norm() < tolerance
    assert (shared_in(model, optimizer) - shared).norm() < tolerance
    assert_alike(shared_in(model, optimizer))


@on_ranks("2+1")
def test_a_late_replica_holds_nobody_up_and_all_end_alike():
    model = nn.Sequential(nn.BatchNorm1d(8), build(seed=hvd.rank()))
    optimizer = hvd.DiLoCoOptimizer(inner(model), model, 10, fragments=2)
    train(model, optimizer, [0])
    if hvd.rank() == 2:
        hvd.barrier()
    train(model, optimizer, range(1, 14))  # Through both fragments' turns.
    if hvd.rank() < 2:
        hvd.barrier()
    train(model, optimizer, range(14, 60))
    own = hvd.allgather(flat(model.parameters())[None])
    assert own[0].equal(own[1])
    assert not own[0].equal(own[2])
    optimizer.merge_replicas()
    merged = flat(model.parameters())
    assert_alike(torch.cat([merged, model[0].running_mean]))
    assert merged.equal(shared_in(model, optimizer))
    assert loss_of(model, rows(0, 0, 500)) < 0.9 * loss_of(build(), rows(0, 0, 500))


@on_ranks("2+1")
def test_merging_gives_the_mean_by_samples():
    model = build()
    optimizer = hvd.DiLoCoOptimizer(inner(model), model, compression=hvd.Compression.none)
    train(model, optimizer, range(5))
    mean = hvd.allreduce(flat(model.parameters()))
    optimizer.merge_replicas()
    assert_close(flat(model.parameters()), mean)


@on_ranks("2+1")
def test_steps_that_one_replicas_scaler_skips_keep_the_schedule():
    model, scaler = build(), torch.amp.GradScaler("cpu")
    optimizer = hvd.DiLoCoOptimizer(inner(model), model, 3, delay=0)
    for step in range(12):
        optimizer.zero_grad()
        overflows = hvd.rank() == 0 and step in (2, 3, 11)
        scaler.scale(loss_of(model, rows(step, 0)) * (torch.inf if overflows else 1)).backward()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
    optimizer.merge_replicas()
    assert scaler.get_scale() == 2 ** (16 if hvd.rank() == 2 else 13)
    assert optimizer.state_dict()["diloco"]["steps"] == 12
    assert flat(model.parameters()).isfinite().all()
    assert_alike(flat(model.parameters()))


@on_ranks("2+1")
def test_a_checkpoint_and_a_copy_go_on_as_the_original_does():
    model = build()
    optimizer = hvd.DiLoCoOptimizer(inner(model), model, 4, delay=0)
    train(model, optimizer, range(7))
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    twins = [copy.deepcopy((model, optimizer))]
    loaded = build(seed=9)
    twins.append((loaded, hvd.DiLoCoOptimizer(inner(loaded), loaded, 4, delay=0)))
    for each, saved in zip(twins[1], torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(saved)
    train(model, optimizer, range(7, 16))
    for twin in twins:
        train(*twin, range(7, 16))
        assert_close(flat(twin[0].parameters()), flat(model.parameters()), atol=1e-3, rtol=0)


@on_ranks("2+1")
def test_a_slow_replica_gets_fewer_samples_and_each_is_used_once():
    model, used, weights = build(), [], set()
    optimizer = hvd.DiLoCoOptimizer(inner(model), model, 6)
    sampler = hvd.elastic.GlobalBatchSampler(range(3000), 30)
    for step in sampler.steps(sampler, optimizer):
        optimizer.zero_grad()
        for indices, weight in step:
            time.sleep(len(indices) * (0.006 if hvd.rank() == 2 else 0.0005))
            (loss_of(model, rows(indices[0], 0)) * weight).backward()
            used.append(indices)
            weights.add(weight)
        optimizer.step()
    optimizer.merge_replicas()
    everyones = hvd.allgather_object(used)
    assert sorted(index for own in everyones for each in own for index in each) == list(range(3000))
    assert len(everyones[2][-1]) < 6
    assert hvd.rank() < 2 or weights == {1}


@on_ranks("2+1")
def test_wrong_use_is_named():
    model = build()
    for settings, message in [
        ({"sync_every": 0}, "sync_every must be a whole number above zero"),
        ({"sync_every": 2.5}, "sync_every must be a whole number above zero"),
        ({"sync_every": 3, "fragments": 4}, "4 fragments cannot each have a turn in 3 steps"),
        ({"fragments": 7}, "6 trained parameters cannot make 7 fragments"),
        ({"delay": 51}, "delay must be None, or 0 to sync_every"),
        ({"outer_lr": float("nan")}, "outer_lr must be above zero"),
        ({"outer_momentum": 1}, "outer_momentum must be from 0 to below 1"),
        ({"compression": hvd.Compression.fp16}, "compression must be"),
        ({"replica": [1]}, "replica must be a name or a number"),
        ({"sync_every": 9 + hvd.rank() // 2}, "sync_every is 9 on rank 0, but 10 on rank 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DiLoCoOptimizer(inner(model), model, **settings)
    with pytest.raises(ValueError, match="SyncBatchNorm would make all replicas meet"):
        hvd.DiLoCoOptimizer(inner(model), [model, hvd.SyncBatchNorm(1)])
    model[0].requires_grad_(False)
    optimizer = hvd.DiLoCoOptimizer(inner(model), model)
    with optimizer.shared_weights(), pytest.raises(RuntimeError, match="inside shared_weights"):
        optimizer.step()
    with pytest.raises(ValueError, match=r"join\(\) cannot be used"):
        hvd.join()
    model[0].requires_grad_(True)
    with pytest.raises(ValueError, match="has been added or unfrozen"):
        train(model, optimizer, [0])
    assert not session.has_aborted()


@pytest.mark.slow
def test_a_saved_optimizer_steps_outside_a_job_as_the_plain_one_does(jobs):
    source = """
        import copy, torch, shoal.torch as hvd
        hvd.init()
        model = torch.nn.Linear(1, 1)
        optimizer = hvd.DiLoCoOptimizer(torch.optim.SGD(model.parameters(), 1), model, 1)
        model, optimizer = copy.deepcopy((model, optimizer))
        hvd.shutdown()
        before = model.bias.item()
        model(torch.ones(1)).backward()
        optimizer.step()
        print(round(before - model.bias.item(), 5))
    """
    assert jobs.start("python", jobs.script(source)).succeed().stdout == "1.0\n"


def test_a_fast_replica_may_reach_the_end_of_its_script_first(jobs):
    source = """
        import torch, shoal.torch as hvd
        hvd.init()
        model = torch.nn.Linear(300, 300)
        plain = torch.optim.SGD(model.parameters(), 0.01)
        optimizer = hvd.DiLoCoOptimizer(plain, model, 10, replica=min(rank, 2))
        sampler = hvd.elastic.GlobalBatchSampler(range(160), 8)
        for step in sampler.steps(sampler, optimizer):
            optimizer.zero_grad()
            for indices, weight in step:
                model(torch.ones(300)).sum().backward()
            optimizer.step()
            time.sleep(0.05 * (rank > 1))
        print("done")
    """
    job = jobs.launch(4, source, "-H", "127.0.0.1:2,127.0.0.2:2", "--preload=torch").succeed()
    assert job.stdout.count("done") == 4
    assert not job.stderr


@pytest.mark.slow
def test_the_example_learns(jobs):
    flags = ["-H", "127.0.0.1:1,127.0.0.2:1", "--min-np=1", "--preload=torch", "python"]
    example = [CHECKOUT / "examples/language_model.py", "--steps=120", "--width=32"]
    job = jobs.start("launch", *flags, *example, "--report-every=40", "--output=weights").succeed()
    losses = list(map(float, re.findall(r"loss (\S+),", job.stdout)))
    assert losses[0] > losses[1] > losses[2] < 3
    assert torch.load(jobs.folder / "weights")


standings = st.builds(
    Standing,
    *(st.just({}), st.integers(0, 2), st.sampled_from(Status), st.integers(0, 2)),
    st.tuples(st.integers(4, 5), st.integers(4, 5)),
    st.tuples(st.booleans(), st.booleans()),
    *(st.tuples(st.booleans()), st.integers(0, 1), st.just(0), st.just({})),
)


@given(st.lists(standings, max_size=6), standings)
def test_every_rank_gets_the_newest_shared_weights_in_one_way(others, newest):
    ranks = [*others, newest._replace(status=Status.READY, versions=(5, 5))]
    replicas = replicas_in(ranks)
    found = plan(ranks, replicas)
    for rank in found.sound:
        for fragment, version in enumerate(ranks[rank].versions):
            teller = ranks[found.tellers[fragment]] if version < 5 else None
            assert not teller or (teller.versions[fragment], teller.has_last[fragment]) == (5, True)
    for members in replicas:
        source, donor = found.sources.get(members[0]), found.donors.get(members[0])
        assert (donor is None) == any(rank in found.sound for rank in members)
        if source is None and donor is None:
            assert len({(ranks[r].history, ranks[r].steps) for r in members}) == 1
            assert found.sound >= set(members)
        else:
            assert (donor if source is None else source) in found.sound
