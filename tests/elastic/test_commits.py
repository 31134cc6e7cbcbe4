"""The in-memory checkpoints, the snapshots, and the other parts that need no job."""

import json
import os
import shutil
import stat
from pathlib import Path

import msgspec
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal._elastic import arrays
from shoal._elastic.layout import Layout
from shoal._elastic.packing import Packed
from shoal.launcher.hosts.host_pool import HostPool
from shoal.launcher.hosts.lists import Host
from shoal.launcher.jobs import key_file
from shoal.runtime.base.errors import MismatchError
from shoal.runtime.base.machine import available_memory
from shoal.runtime.protocol.commits import Commit, Load, Reserve, Written
from shoal.runtime.storage.arena import SharedArena
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.storage.files import SnapshotError
from shoal.runtime.storage.shard_store import ShardStore
from shoal.runtime.storage.snapshots import MANIFEST, TENSORS, Snapshots
from support.jobs import CHECKOUT


def commit_to(checkpoints, sequence, values, writers=1, step=None):
    packed = Packed()
    for name, value in values.items():
        packed.add(name, value)
    layout = packed.layout()
    tail = (layout.header(), msgspec.msgpack.encode(packed.objects))
    commit = Commit(1, sequence, layout.data_bytes, *map(len, tail), step=step)
    memory = memoryview(bytearray(commit.size))
    memory[layout.data_bytes :] = b"".join(tail)
    for index in range(writers):
        buffer = checkpoints.reserve(Reserve(commit.name, commit.size, 0, writers))
        packed.copy_into(memory, layout, index, writers)
        os.pwrite(checkpoints.descriptors[buffer], memory, 0)
        checkpoints.note_written(Written(commit.name, commit))


def read(checkpoints):
    commit, buffer = checkpoints.newest
    memory = memoryview(bytearray(os.pread(checkpoints.descriptors[buffer], commit.size, 0)))
    end = commit.data_bytes + commit.header_bytes
    views = Layout.parse(memory[commit.data_bytes : end]).views(memory, arrays.current())
    packed = Packed(msgspec.msgpack.decode(memory[end:]), views)
    return {name: packed.value(name, borrow=False) for name in packed.objects}


def save(location, *sequences):
    for sequence in sequences:
        commit_to(
            checkpoints := InMemoryCheckpoints(0, True),
            sequence,
            {"step": sequence, "w": torch.ones(20_000)},
        )
        with checkpoints.pin() as pinned:
            Snapshots(str(location)).write(*pinned)
        Snapshots(str(location)).prune(checkpoints.newest[0], keep=2)


def load(location):
    checkpoints, notes = InMemoryCheckpoints(0, True), []
    Snapshots(str(location)).load(checkpoints, ShardStore(SharedArena()), notes.append, Load(0, 1))
    return checkpoints.newest and read(checkpoints), "\n".join(notes)


DTYPES = [torch.float64, torch.bfloat16, torch.int32, torch.bool, torch.uint8]


@given(
    st.lists(st.tuples(st.sampled_from(DTYPES), st.sampled_from([0, 1, 7, 40_001]), st.booleans())),
    st.integers(1, 5),
)
def test_any_tensors_pass_through_a_snapshot_that_safetensors_reads(kinds, writers):
    tensors = {}
    for number, (dtype, count, is_transposed) in enumerate(kinds[:6]):
        tensor = torch.arange(3 * count).to(dtype).view(3, count)
        tensors[f"t{number}"] = tensor.T if is_transposed else tensor
    commit_to(checkpoints := InMemoryCheckpoints(0, True), 1, {"model": tensors}, writers)
    snapshots = Snapshots("memory://property")
    with checkpoints.pin() as pinned:
        snapshots.write(*pinned)
    torch.testing.assert_close(load("memory://property")[0], {"model": tensors}, rtol=0, atol=0)
    (file,) = snapshots.storage.files.glob(f"/property/*/{TENSORS}")
    opened = safetensors.torch.load(snapshots.storage.files.cat_file(file))
    for name, tensor in tensors.items():
        assert not tensor.numel() or torch.equal(opened[f"model.{name}"], tensor)
    snapshots.storage.files.rm("/property", recursive=True)


def test_a_commit_that_is_cut_short_or_too_large_leaves_the_last_one_whole():
    checkpoints = InMemoryCheckpoints(limit=1 << 20, has_snapshots=True)
    commit_to(checkpoints, 1, {"step": 1})
    with checkpoints.pin() as (pinned, descriptor):
        before = os.pread(descriptor, pinned.size, 0)
        for sequence in range(2, 9):
            commit_to(checkpoints, sequence, {"step": sequence})
        assert (os.pread(descriptor, pinned.size, 0), len(checkpoints.descriptors)) == (before, 3)
    os.pwrite(checkpoints.descriptors[checkpoints.reserve(Reserve((1, 9), 99, 0, 2))], bytes(99), 0)
    checkpoints.note_written(Written((1, 9), Commit(1, 9, 99, 0, 0)))
    with pytest.raises(MismatchError, match="different shapes"):
        checkpoints.reserve(Reserve((1, 9), 99, 1, 2))
    with pytest.raises(MemoryError, match=r"takes 4 MiB and a node keeps 3 copies, .* only 1 MiB"):
        commit_to(checkpoints, 10, {"big": torch.ones(1 << 20)})
    assert read(checkpoints) == {"step": 8}


def test_a_state_above_the_memory_limit_ends_the_job_at_once(training):
    limit = {"SHOAL_COMMIT_MEMORY_MB": "5"}
    job = training.launch("-np 1 --min-np 1", env=limit, extra="big=torch.ones(1 << 20)")
    assert job.wait() == 1
    assert "StateError: the state takes 4 MiB and a node keeps 2 copies" in job.report
    assert job.stderr.count("Traceback") == 2  # As the worker printed it, and in the report.


def test_a_containers_memory_limit_counts(tmp_path):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/pod/job\n")
    (tmp_path / "pod/job/memory.max").write_text("max\n")
    (tmp_path / "pod/memory.max").write_text("1000\n")
    (tmp_path / "pod/memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    assert available_memory(tmp_path, tmp_path / "membership") == 600


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "it is torn": lambda folder: (folder / MANIFEST).unlink(),
    "its manifest is corrupt": lambda folder: (folder / MANIFEST).write_text('{"format_ver'),
    "format version 3": lambda folder: (folder / MANIFEST).write_text('{"format_version": 3}'),
    "tensors.safetensors is corrupt: its checksum": lambda folder: flip_a_bit(folder / TENSORS),
    "objects.msgpack is corrupt": lambda folder: flip_a_bit(folder / "objects.msgpack"),
    "it has 9 bytes": lambda folder: os.truncate(folder / TENSORS, 9),
    TENSORS: lambda folder: (folder / TENSORS).unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_snapshot_is_named_and_the_one_before_is_used(tmp_path, message):
    save(tmp_path, 1, 2, 3)
    older, newest = sorted(tmp_path.iterdir())
    DAMAGE[message](newest)
    values, notes = load(tmp_path)
    assert values["step"] == 2
    assert f"skipping the snapshot {newest}: " in notes
    assert message in notes
    shutil.rmtree(older)
    if message == "it is torn":
        assert load(tmp_path)[0] is None
    else:
        with pytest.raises(SnapshotError, match=f"(?s)no snapshot can be used.*{message}"):
            load(tmp_path)


def test_only_its_own_old_snapshots_are_pruned(tmp_path):
    save(tmp_path, 1, 2)
    newer_format, torn = sorted(tmp_path.iterdir())
    DAMAGE["format version 3"](newer_format)
    DAMAGE["it is torn"](torn)
    (tmp_path / "commit-notes").mkdir()
    save(tmp_path, 3, 4, 5)
    assert [path.name.split("-")[1].lstrip("0") for path in sorted(tmp_path.iterdir())] == [
        *"145",
        "notes",
    ]


def test_a_full_disk_harms_no_snapshot(tmp_path, jobs):
    (tmp_path / "disk").mkdir()
    source = """
        import pytest
        from elastic.test_commits import load, save
        save("disk", 1)
        with pytest.raises(OSError, match="No space left"):
            save("disk", 2)
        assert (len(os.listdir("disk")), load("disk")[0]["step"]) == (1, 1)
    """
    mounted = 'mount -t tmpfs -o size=128k tmpfs disk && exec python "$0"'
    command = ["unshare", "--mount", "--map-root-user", "sh", "-c", mounted, jobs.script(source)]
    job = jobs.start(*command, env={"PYTHONPATH": str(CHECKOUT / "tests")})
    if job.wait() and job.stderr.startswith(("unshare:", "mount:")) and not os.environ.get("CI"):
        pytest.skip(f"cannot mount a small disk: {job.stderr}")
    job.succeed()


def test_format_version_1_still_opens():
    folder = Path(__file__).with_name("snapshot_v1")
    assert json.loads(next(folder.glob(f"*/{MANIFEST}")).read_text())["format_version"] == 1
    values, _ = load(folder)
    assert (values["batch"], values["sampler"]) == (7, {"epoch": 2, "position": 4})
    assert values["model"]["weight"].tolist() == [[0.5, -1.0]]
    assert values["optimizer"]["state"][0]["momentum_buffer"].tolist() == [[1.0, 2.0]]
    assert values["counts"].tolist() == [1, 2, 3]


def test_a_failing_host_waits_longer_each_time_but_never_beyond_the_cap():
    pool, now, waits = HostPool(cooldown=(1, 9)), 0.0, []
    pool.relist([(Host("a"), 1)])
    ((node, _, _),) = pool.take_due(now)
    for _ in range(40):
        pool.note_end(node, failed_at := now)
        while not (due := pool.take_due(now)):
            now += 0.25
        node = due[0][0]
        waits.append(now - failed_at)
    assert (2 <= waits[0] <= 3, 4 <= waits[1] <= 5, set(waits[3:])) == (True, True, {9})


def test_a_host_that_is_listed_again_stays_unless_it_was_drained_by_hand():
    pool, listed = HostPool(cooldown=(1, 9)), [(Host("a"), 1), (Host("b"), 1)]
    pool.relist(listed)
    pool.take_due(0)
    assert pool.relist([]) == ([], [0, 1])
    assert pool.relist(listed) == ([(0, "a", 1), (1, "b", 1)], [])
    pool.bar(1)
    assert pool.relist([(host, 2) for host, _ in listed]) == ([(0, "a", 2)], [])


def test_key_files(tmp_path):
    key_file.create_if_missing(path := str(tmp_path / "key"))
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    keys, text = key_file.read_keys(path), Path(path).read_text()
    Path(path).write_text(f"\ufeff {text.strip()}\r\n\r\n")
    key_file.create_if_missing(path)
    assert key_file.read_keys(path) == keys
    Path(path).write_text("password")
    with pytest.raises(ValueError, match="at least 32 characters"):
        key_file.read_keys(path)
    os.chmod(path, 0o644)
    with pytest.raises(ValueError, match="anyone can read"):
        key_file.read_keys(path)
