"""Streams: each sample once, in one order, from any kind of shard and through any change."""

import contextlib
import io
import itertools
import json
import pickle
import random
import tarfile
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import shoal.torch as hvd
from shoal._data.lanes import interleave
from shoal.torch import elastic
from support.jobs import CHECKOUT
from support.ranks import on_ranks


@given(st.lists(st.none() | st.integers(0, 9), min_size=1, max_size=6), st.integers(0, 60))
def test_lanes_take_turns_until_they_end(lengths, position):
    turns = [
        lane
        for level in range(position)
        for lane, length in enumerate(lengths)
        if length is None or level < length
    ]
    assert interleave(position, lengths) == list(map(turns[:position].count, range(len(lengths))))


class Counter(IterableDataset):
    """Has a state, and counts the samples that all its copies have made."""

    made = 0

    def __init__(self, samples):
        self.samples, self.at = samples, 0

    def __iter__(self):
        while self.at < len(self.samples):
            self.at, Counter.made = self.at + 1, Counter.made + 1
            yield self.samples[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def idle_optimizer():
    parameter = nn.Parameter(torch.zeros(1))
    return hvd.DistributedOptimizer(torch.optim.SGD([parameter]), [("idle", parameter)])


def read(stream, loader=None, reducer=None, steps=None):
    """Each step's samples over all ranks, and the state after it."""
    found, loader = [], stream if loader is None else loader
    for step in itertools.islice(stream.steps(loader, reducer or idle_optimizer()), steps):
        own = [(list(map(int, batch)), weight) for batch, weight in step]
        pieces = list(itertools.chain(*hvd.allgather_object(own)))
        batch = [sample for samples, weight in pieces if weight for sample in samples]
        for samples, weight in pieces:
            assert weight in (0, pytest.approx(hvd.size() * len(samples) / len(batch)))
        found.append((batch, pickle.loads(pickle.dumps(stream.state_dict()))))
    assert all(each == found for each in hvd.allgather_object(found))
    return found


def batches(found):
    return [batch for batch, _ in found]


def expected_batches(shards, batch_size, key, lanes, buffer):
    """The order, by its definition. Stored positions refer to it."""
    lanes = min(lanes, len(shards))
    order = np.random.RandomState(key).permutation(len(shards)) if key else range(len(shards))
    size, turns = -(-buffer // lanes), []
    for lane in range(lanes):
        samples = [each for number in order[lane::lanes] for each in shards[number]]
        for number, start in enumerate(range(0, len(samples), size)):
            block = samples[start : start + size]
            block = np.random.RandomState([*key, lane, number]).permutation(block) if key else block
            turns += [(start + index, lane, int(each)) for index, each in enumerate(block)]
    turns.sort()
    steps = [turns[at : at + batch_size] for at in range(0, len(turns), batch_size)]
    return [[each[2] for each in sorted(step, key=lambda each: each[1])] for step in steps]


@on_ranks(1, "2+1", 5)
def test_the_order_depends_on_no_size_and_goes_on_from_any_state():
    choices = random.Random(0)
    for case in range(12):
        lengths = [choices.choice([0, 1, 4, 8, 13, 30]) for _ in range(choices.randint(0, 6))]
        shards = [range(100 * n, 100 * n + length) for n, length in enumerate([*lengths, 6])]
        batch_size, cap, lanes, buffer = (choices.randint(1, top) for top in (14, 5, 5, 12))
        shuffle, drop_last = choices.random() < 0.7, choices.random() < 0.3
        options = {"lanes": lanes, "shuffle_buffer": buffer}
        options["read"] = [None, iter, None][case % 3]
        source = list(map(Counter, shards)) if case % 3 == 2 else shards
        # A model in place of the optimizer brings padding.
        reducer = nn.Linear(1, 1) if case % 2 else idle_optimizer()
        streams = [
            elastic.GlobalBatchStream(source, batch_size, cap, shuffle, case, drop_last, **options)
            for _ in range(2)
        ]
        for epoch in range(2):
            key = [case, epoch] if shuffle else None
            expected = expected_batches(shards, batch_size, key, lanes, buffer)
            assert sorted(itertools.chain(*expected)) == list(itertools.chain(*shards))
            workers = hvd.rank() % 2 if case in (4, 5) else 0
            found = read(streams[0], streams[0].loader(num_workers=workers), reducer)
            assert batches(found) == [b for b in expected if len(b) == batch_size or not drop_last]
        for at in choices.sample(range(len(found)), min(2, len(found))):
            streams[1].load_state_dict(found[at][1])
            assert read(streams[1], None, reducer) == found[at + 1 :]
            assert streams[1].epoch == 2


@on_ranks(3)
def test_a_batch_that_skips_most_lanes_goes_on_from_every_state():
    shards = [range(100 * n, 100 * n + 3 + 2 * n) for n in range(6)]
    stream = elastic.GlobalBatchStream(shards, 2, shuffle_buffer=24)
    found = read(stream)
    assert batches(found) == expected_batches(shards, 2, [0, 0], 6, 24)
    for at, (_, state) in enumerate(found):
        stream.load_state_dict(state)
        assert read(stream, steps=4) == found[at + 1 :][:4]


@on_ranks(3)
def test_a_rank_reads_only_its_lanes_and_nothing_is_read_again_to_resume():
    opened = set()

    def open_shard(number):
        opened.add(number)
        return Counter(range(number * 10**9, (number + 1) * 10**9))

    def make():
        return elastic.GlobalBatchStream(range(60), 12, read=open_shard, lanes=6, shuffle_buffer=24)

    found = read(make(), steps=100)
    assert len(opened) == 2
    resumed, Counter.made = make(), 0
    resumed.load_state_dict(found[-2][1])
    assert read(resumed, steps=1) == found[-1:]
    assert Counter.made <= 2 * 3 * 4


@on_ranks(3)
def test_a_slow_rank_gets_less_of_a_stream_whose_order_stays():
    shards = [range(1000 * n, 1000 * n + 150 + n) for n in range(6)]
    stream = elastic.GlobalBatchStream(shards, 24, lanes=4, shuffle_buffer=40)
    loader, optimizer, shares = stream.loader(num_workers=hvd.rank() % 2), idle_optimizer(), []
    while not shares or len(shares[-3][2]) > 4:
        assert stream.epoch < 10
        expected, shares = expected_batches(shards, 24, [0, stream.epoch], 4, 40), []
        for step in stream.steps(loader, optimizer):
            own = []
            for batch, _ in step:
                time.sleep(0.008 * len(batch) * (hvd.rank() == 2))
                own += batch.tolist()
            shares.append(hvd.allgather_object(own))
        assert [list(itertools.chain(*each)) for each in shares] == expected


@pytest.fixture
def folder(tmp_path):
    """Has the numbers below 90 in three files of each kind."""
    import pyarrow.parquet

    for number, values in enumerate(np.split(np.arange(90), [41, 60])):
        table = pyarrow.table({"n": values})
        pyarrow.parquet.write_table(table, tmp_path / f"{number}.parquet", row_group_size=7)
        (tmp_path / f"{number}.json").write_text("\n".join(map(json.dumps, table.to_pylist())))
        np.save(tmp_path / f"{number}.npy", values)
        with tarfile.open(tmp_path / f"{number}.tar", "w") as archive:
            for value in values:
                archive.addfile(tarfile.TarInfo(str(value)))
    return tmp_path


def members(path):
    with tarfile.open(path, "r|") as archive:
        yield from (int(each.name) for each in archive)


def read_files(folder):
    import datasets

    def load(kind):
        files = sorted(map(str, folder.glob(f"*.{kind}")))
        options = {"split": "train", "streaming": True, "cache_dir": str(folder / "cache")}
        return datasets.load_dataset(kind, data_files=files, **options)

    def twice(rows):
        return {"n": [each + half for each in rows["n"] for half in (0, 90)]}

    parquet, field = load("parquet"), lambda row: row["n"]
    doubled = load("json").map(twice, batched=True, batch_size=5)
    cases = [
        (parquet, None, field, range(90)),
        (parquet.filter(lambda row: row["n"] % 3 == 0), None, field, range(0, 90, 3)),
        (parquet.skip(50), None, field, range(50, 90)),
        ([parquet.take(9), parquet.skip(9).with_format("torch")], None, field, range(90)),
        (doubled, None, field, range(180)),
        (sorted(folder.glob("*.tar")), members, None, range(90)),
        (sorted(folder.glob("*.npy")), lambda path: np.load(path, "r"), None, range(90)),
    ]
    for shards, opener, transform, samples in cases:
        stream = elastic.GlobalBatchStream(shards, 16, read=opener, lanes=2, shuffle_buffer=6)
        found = read(stream, stream.loader(transform))
        assert sorted(itertools.chain(*batches(found))) == list(samples)
        for at, (_, state) in enumerate(found):
            stream.load_state_dict(state)
            resumed = read(stream, stream.loader(transform), steps=2)
            assert batches(resumed) == batches(found[at + 1 :][:2])
    with pytest.raises(ValueError, match=r"leave out the dataset's shuffle\(\)"):
        elastic.GlobalBatchStream(parquet.shuffle().map(lambda row: row), 4)
    with pytest.raises(ValueError, match="leave out split_dataset_by_node"):
        elastic.GlobalBatchStream(datasets.distributed.split_dataset_by_node(parquet, 0, 3), 4)


def test_hugging_face_datasets_tar_files_and_token_files(jobs, folder):
    source = f"""
        import datasets.distributed, pathlib
        from data.test_streams import read_files
        sh.init()
        read_files(pathlib.Path({str(folder)!r}))
    """
    variables = {"PYTHONPATH": str(CHECKOUT / "tests"), "HF_HUB_OFFLINE": "1"}
    variables["HF_HOME"] = str(folder / "home")
    jobs.launch(2, source, "--preload=torch,datasets", env=variables).succeed()


@on_ranks(3)
def test_misuse_and_changes_are_named():
    shards, stream = [range(20), range(20, 40)], elastic.GlobalBatchStream
    for source, error, message in [
        ([], ValueError, "has no shards"),
        ("a.tar", TypeError, r"give \['a.tar'\]"),
        (["a.tar"], TypeError, "the function that opens one as `read`"),
        (iter(range(3)), TypeError, "can be read only once"),
    ]:
        with pytest.raises(error, match=message):
            stream(source, 4)
    with pytest.raises(ValueError, match="lanes must be a whole number"):
        stream(shards, 4, lanes=0)
    with pytest.raises(ValueError, match="have no samples"):
        read(stream([[]], 4))
    with pytest.raises(RuntimeError, match="only through its steps"):
        list(stream(shards, 4).loader())
    with pytest.raises(ValueError, match=r"this stream's loader\(\)"):
        read(stream(shards, 4), DataLoader(range(3)))
    with pytest.raises(hvd.MismatchError, match="ranks 0 and 1 differ in their checksum"):
        read(stream([f"{hvd.rank()}.tar"], 4, read=members))
    # The rank that reports the block's length is right by definition.
    unlike = stream([range(9 + hvd.rank())], 6)
    with pytest.raises(hvd.MismatchError) if hvd.rank() != 1 else contextlib.nullcontext():
        next(unlike.steps(unlike, idle_optimizer()))
    found = read(stream(shards, 4))
    for changed, message in [
        (stream(shards[:1], 4), "the number of shards was 2 and is now 1"),
        (stream(shards, 4, seed=1), "seed was 0 and is now 1"),
        (stream(shards, 4, shuffle_buffer=9), "shuffle_buffer was 2048 and is now 9"),
    ]:
        changed.load_state_dict(found[1][1])
        with pytest.raises(hvd.MismatchError, match=f"at sample 8 of epoch 0: {message}"):
            read(changed)
    (larger := stream(shards, 7)).load_state_dict(found[1][1])
    with contextlib.redirect_stderr(io.StringIO()) as said:
        rest = batches(read(larger))
    assert sorted(itertools.chain(*batches(found[:2]), *rest)) == list(range(40))
    assert ("batch_size was 4 and is now 7" in said.getvalue()) == (hvd.rank() == 0)


TRAINER = """
    import itertools, torch, shoal.torch as hvd
    from shoal.torch import elastic
    from data.test_streams import expected_batches

    def build():
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 3).double()
        return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def loss(model, numbers):
        return (model(numbers.double().sin()[:, None]) - 1).square().mean()

    hvd.init()
    shards = [range(a, b) for a, b in itertools.pairwise([0, 90, 101, 230, 300, 417])]
    model, optimizer = build()
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    stream = elastic.GlobalBatchStream(shards, 7, 2, read=iter, lanes=3, shuffle_buffer=15)
    loader = stream.loader(torch.tensor, num_workers=1)

    @elastic.run
    def train(state):
        print("enter", os.getpid(), os.getppid(), hvd.rank(), hvd.size(), 0, state.steps)
        while True:
            for step in stream.steps(loader, optimizer):
                optimizer.zero_grad()
                uses = torch.zeros(417)
                for numbers, weight in step:
                    (loss(model, numbers) * weight).backward()
                    uses += numbers.bincount(minlength=417)
                uses = hvd.allreduce(uses, op=hvd.Sum)
                optimizer.step()
                state.uses, state.steps = state.uses + uses, state.steps + 1
                if hvd.rank() == 0:
                    with open("steps", "a") as log:
                        print(state.steps, hvd.size(), file=log)
                time.sleep(0.01)
                state.step_done()
            if hvd.broadcast_object(os.path.exists("stop")):
                return

    state = elastic.TorchState(model, optimizer, stream=stream, steps=0, uses=torch.zeros(417))
    train(state)
    alone, plain = build()
    for epoch in range(stream.epoch):
        for batch in expected_batches(shards, 7, [0, epoch], 3, 15):
            plain.zero_grad()
            loss(alone, torch.tensor(batch)).backward()
            plain.step()
    assert (state.uses == stream.epoch).all()
    assert torch.allclose(model.weight, alone.weight, rtol=0, atol=1e-9)
    print("verified")
"""


def test_a_stream_is_exact_through_a_kill_a_resize_and_a_restart(training, jobs):
    def launch(ranks):
        flags = "--min-np 1 --state-dir state --commit-interval 0.1 --preload=torch"
        return jobs.launch(
            ranks, TRAINER, *flags.split(), env={"PYTHONPATH": str(CHECKOUT / "tests")}
        )

    job = launch(3)
    training.wait_for_steps(job, 3, 15)
    training.kill(job, 0)
    job.wait_for("after a replacement")
    jobs.start("shoal", "resize", "2", "--job", str(job.process.pid)).succeed()
    training.wait_for_steps(job, 2, 7)
    job.process.terminate()
    assert job.wait() == 75
    job = launch(1)
    training.wait_for_steps(job, 1)
    assert training.entries(job)[0][-1] > 20
    training.finish(job, size=1)


class Split(Counter):
    def __iter__(self):
        return itertools.islice(super().__iter__(), hvd.rank(), None, hvd.size())


def test_a_stateful_loader_over_a_split_stream_is_refused_at_a_resize(jobs):
    source = """
        import shoal.torch as hvd
        from shoal.torch import elastic
        from torchdata.stateful_dataloader import StatefulDataLoader
        from data.test_streams import Counter, Split

        @elastic.run
        def train(state):
            print("begins with", hvd.size())
            for _ in zip(state.whole, state.split):
                hvd.barrier()
                state.commit()
                if hvd.rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)

        hvd.init()
        whole, split = (StatefulDataLoader(kind(range(99))) for kind in (Counter, Split))
        train(elastic.TorchState(whole=whole, split=split))
    """
    flags = ["--min-np", "1", "--preload=torch"]
    job = jobs.launch(2, source, *flags, env={"PYTHONPATH": str(CHECKOUT / "tests")})
    assert job.wait() == 1
    assert "If its stream is split by rank, that can repeat or skip samples" in job.stderr
    assert "'split' does not fit this one: its stream is split by rank" in job.stderr
    assert "cannot go on with 1. Give all of the stream's shards to elastic.GlobalB" in job.stderr
    assert "begins with 1" not in job.stdout
