"""Snapshots through failures of the storage, and one job at a time in a state directory."""

import json
import os
import socket
import subprocess
import threading
import time

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from shoal.runtime.base.location import checked_location
from shoal.runtime.base.settings import read_settings
from shoal.runtime.protocol.commits import Load, Newest
from shoal.runtime.protocol.tables import SettleTables, Spec
from shoal.runtime.storage import claim, directory, saver
from support.jobs import wait_until
from support.stores import Nodes


class Faulty(LocalFileSystem):
    """A disk whose `on_open` may raise, or wait."""

    protocol, cachable = "faulty", False

    @staticmethod
    def on_open(path, mode):
        pass

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("faulty://"))

    def _open(self, path, mode="rb", **options):
        self.on_open(path, mode)
        return super()._open(path, mode, **options)


fsspec.register_implementation("faulty", Faulty)


@pytest.fixture
def node(tmp_path, monkeypatch):
    for module in (claim, directory):
        monkeypatch.setattr(module, "RENEWAL_INTERVAL", 0.1)
    monkeypatch.setattr(saver, "_REPORT_INTERVAL", 0.05)
    with Nodes() as make:
        yield lambda *job, **options: make(f"faulty://{tmp_path}", *job, **options)


@pytest.fixture
def fail(monkeypatch):
    """Makes files fail to open if their path has this text. None mends that."""

    def set_fault(text, error=OSError(5, "Input/output error")):  # noqa: B008
        def on_open(path, mode):
            if text is not None and text in path:
                raise error

        monkeypatch.setattr(Faulty, "on_open", staticmethod(on_open))

    return set_fault


def steps_in(folder):
    return sorted(json.loads(each.read_text())["step"] for each in folder.glob("*/manifest.json"))


def note_in(folder):
    return json.loads((folder / claim.CLAIM).read_text())


def change_holder(folder, **fields):
    note = note_in(folder)
    (folder / claim.CLAIM).write_text(json.dumps(note | {"holder": note["holder"] | fields}))


def fall_silent(running, folder, **holder):
    """As if it were killed, or cut off."""
    running.store.take_charge(False)
    kept = running.store._saver.directory
    wait_until(lambda: kept._stated is None, "the last renewal")
    change_holder(folder, **holder)


def in_background(function):
    results = []
    threading.Thread(target=lambda: results.append(function()), daemon=True).start()
    return lambda: wait_until(lambda: results, function)[0]


def test_a_failed_write_is_tried_again_and_the_store_says_what_is_saved(node, fail, tmp_path):
    first, began = node(keep_snapshots=3), time.time()
    assert (first.load(), first.store.saved) == (None, None)
    assert first.notes == [f"starting afresh: faulty://{tmp_path} has nothing to resume from"]
    fail("tensors")
    first.commit(10)
    wait_until(lambda: first.store.problem == "Input/output error", "the failure")
    assert not first.store.flush(0.2)
    assert "waiting up to 0 s more for a snapshot to be written" in first.said
    assert "the last commit could not be saved" in first.said
    flushed = in_background(lambda: first.store.flush(100))
    fail(None)
    assert (flushed(), first.store.problem, first.store.saved.step) == (True, "", 10)
    assert first.said.count("cannot write a snapshot") == 1
    for step in (20, 35, 40):
        first.commit(step, b"at %d" % step)
        assert first.store.flush(100)
    assert steps_in(tmp_path) == [20, 35, 40]

    second = node()
    assert (second.load(), second.ask(Newest()).commit.step) == (b"at 40", 40)
    assert second.store.saved == first.store.saved
    assert began <= second.store.saved.time <= time.time()
    assert second.notes == [f"resuming from the snapshot {first.store.saved.location}, at step 40"]


def test_a_flush_tells_its_progress_and_gives_up_on_what_cannot_mend(node, fail, monkeypatch):
    let_go, only = threading.Event(), node()
    monkeypatch.setattr(
        Faulty, "on_open", staticmethod(lambda path, _: "objects" in path and let_go.wait())
    )
    only.commit(1, bytes(3 << 20))
    flushed = in_background(lambda: only.store.flush(100))
    wait_until(lambda: "(3.0 of 3.0 MiB of the state)" in only.said, lambda: only.said)
    assert not only.store.flush(0)
    assert "there was no time to save the last commit" in only.said
    let_go.set()
    assert flushed()
    fail("tensors", PermissionError("Access Denied"))
    only.commit(2)
    assert not only.store.flush(1e6)
    assert (only.store.problem, only.store.saved.step) == ("Access Denied", 1)


@pytest.mark.parametrize(("seconds", "steps"), [(1e6, [1, 2]), (3000, [2]), (1000, [1, 2])])
def test_an_older_snapshot_makes_way_if_only_the_newest_fits(
    node, tmp_path, monkeypatch, seconds, steps
):
    let_go, only = threading.Event(), node()
    monkeypatch.setattr(
        Faulty, "on_open", staticmethod(lambda path, _: "objects" in path and let_go.wait())
    )
    only.commit(1, bytes(10_000), objects=9000)
    busy = only.store._saver
    wait_until(lambda: busy._state.progress.done > 1000, "a tenth of the snapshot")
    busy._last_start -= 200  # So the whole takes 2,000 s.
    only.commit(2)
    flushed = in_background(lambda: only.store.flush(seconds))
    wait_until(lambda: "waiting up to" in only.said, "the flush")
    let_go.set()
    assert (flushed(), steps_in(tmp_path), "cannot" in only.said) == (True, steps, False)


def test_a_sharded_snapshot_counts_once_the_node_that_failed_has_caught_up(node, fail, tmp_path):
    first = node()
    second = node(first.job, in_charge=False)
    assert (first.load(0, 2), second.load(1, 2), second.notes) == (None, None, [])
    fail("shards-00001")
    for owner, each in enumerate([first, second]):
        each.commit(1, owner=owner, part_count=2, snapshot_id="0123abcd")
    wait_until(lambda: second.store.problem, "the failure")
    assert (first.store.flush(100), first.store.saved) == (True, None)
    for step in (2, 3, 4):  # Training goes on, and reuses the buffers.
        second.commit(step, b"later", owner=1, part_count=2)
    assert not second.ask(Newest()).may_save
    fail(None)
    assert (second.store.flush(100), second.store.saved.step) == (True, 1)
    assert next(tmp_path.glob("*/shards-00001.safetensors")).read_bytes() == b"state"


def test_tables_are_tried_again_until_the_next_commit_which_does_not_wait(node, fail):
    only, shard = node(), (0, 0)

    def commit(step, snapshot_id=""):
        tables = {"shard_count": 1, "shards": (shard,), "snapshot_id": snapshot_id}
        only.commit(step, owner=0, part_count=1, **tables)
        only.ask(SettleTables(rolls_back=False))

    only.load()
    only.store.shard_store.open(shard, Spec("table", "float32", 4))
    fail("tables-")
    commit(1, "00000001")
    wait_until(lambda: only.store.problem, "the failure")
    fail(None)
    assert (only.store.flush(100), only.store.saved.step) == (True, 1)
    fail("tables-")
    commit(2, "00000002")
    wait_until(lambda: only.store.problem, "the failure")
    commit(3)
    fail(None)
    assert (only.store.flush(100), only.store.saved.step) == (False, 1)
    commit(4, "00000004")
    assert only.store.flush(100)
    only.commit(5, owner=0, part_count=1, shard_count=1, shards=(shard,), snapshot_id="00000005")
    assert (only.store.flush(100), only.store.saved.step) == (False, 4)


def test_a_second_job_is_refused_through_an_outage_and_a_change_of_node(node, fail, tmp_path):
    first, refusal = node(), rf"another job is using it \(process {os.getpid()} on "
    helper = node(first.job, in_charge=False)
    first.load(0, 2)
    helper.load(1, 2)
    fail("")
    first.commit(1)
    wait_until(lambda: first.store.problem, "the failure")
    fail(None)
    with pytest.raises(RuntimeError, match=refusal):
        node().load()
    first.store.is_leaving = True
    assert first.store.flush(100)
    assert note_in(tmp_path)["phase"] != "ended"
    first.store.take_charge(False)
    helper.store.take_charge(True)
    with pytest.raises(RuntimeError, match=refusal):
        node().load()
    helper.commit(2, b"second")
    assert helper.store.flush(100)
    assert node().load() == b"second"


def test_a_rerun_waits_for_the_last_snapshot_of_a_job_that_is_ending(node, tmp_path):
    first, second = node(), node()
    first.load()
    first.store.hurry()
    wait_until(lambda: note_in(tmp_path)["phase"] == "ending", "the claim to say so")
    loaded = in_background(second.load)
    wait_until(lambda: "to finish" in second.said, "the notice")
    first.commit(1, b"last")
    assert (first.store.flush(100), loaded()) == (True, b"last")


def test_a_silent_holder_on_this_machine_counts_for_as_long_as_it_lives(
    node, tmp_path, monkeypatch
):
    monkeypatch.setattr(claim, "WATCH", 0.3)
    (first := node()).load()
    fall_silent(first, tmp_path)
    with pytest.raises(RuntimeError, match="another job is using it"):
        node().load()
    with subprocess.Popen(["true"]) as dead:
        change_holder(tmp_path, pid=dead.pid)
    (rerun := node()).load()
    assert len(rerun.notes) == 1


@pytest.mark.parametrize("job", [None, f"{claim.FROM_KEY}same"])
def test_a_job_that_was_replaced_writes_and_prunes_no_more(node, tmp_path, monkeypatch, job):
    (first := node(job)).load()
    first.commit(1, generation=100)
    wait_until(lambda: first.store.saved, "a snapshot")
    fall_silent(first, tmp_path, host="elsewhere")
    with monkeypatch.context() as hasty:
        hasty.setattr(claim, "WATCH", 0.3)
        rerun = node(job)
        assert rerun.load() == b"state"
    assert "watching for up to" in rerun.said
    assert "on elsewhere shows no sign of life" in rerun.said
    rerun.commit(2, generation=200)
    wait_until(lambda: note_in(tmp_path)["generation"] == 200, "a renewal")
    assert rerun.store.flush(100)
    first.store.take_charge(True)
    first.commit(50, generation=101)
    assert not first.store.flush(1e6)
    assert "has taken it over, so this one saves no more" in first.said
    assert (steps_in(tmp_path), note_in(tmp_path)["phase"]) == ([1, 2], "ended")
    if not job:
        assert "has taken it over" in first.store.answer(Load(0, 1)).reason


def test_a_job_with_the_same_key_is_refused_while_the_first_runs(node, monkeypatch):
    monkeypatch.setattr(claim, "WATCH", 1.0)
    with monkeypatch.context() as far:
        far.setattr(claim, "_this_process", lambda _: claim.Holder("elsewhere", "", 7, 0))
        node(job := f"{claim.FROM_KEY}same").load()
    with pytest.raises(RuntimeError, match=r"another job is using it \(process 7 on elsewhere"):
        node(job).load()


def test_what_cannot_be_a_state_directory():
    for text in ["s3:/b/run", "s3:b/run", "s3//b/run", "gs:/b", "/home/me/s3:/b", "host:/data"]:
        with pytest.raises(ValueError, match="is not a URL"):
            checked_location(text)
    for text, message in [("s3:///run", "no bucket"), ("https://b.example/r", "AWS_ENDPOINT_URL")]:
        with pytest.raises(ValueError, match=message):
            checked_location(text)
    with pytest.raises(ValueError, match="SHOAL_STATE_DIR: it is empty"):
        read_settings({"SHOAL_STATE_DIR": " "})
    for text in ["s3", "s3/run", "run-10:30", "gs://b", "file:///tmp/a", "simplecache::s3://b/r"]:
        assert checked_location(text) == text


def test_commands_refuse_an_unusable_state_directory(jobs):
    (jobs.folder / "file").touch()
    commands = {
        "launch -np 1 --state-dir= true": "--state-dir: it is empty",
        "launch -np 1 --state-dir=file true": "file is a file",
        "launch -H localhost:1 --state-dir=file/state true": "Not a directory",
        "shoal coordinator --key-file=key -np 1 --loopback --state-dir=s3:/b": "is not a URL",
        "shoal coordinator --key-file=key -np 1 --loopback --state-dir=file": "file is a file",
    }
    for job, message in [(jobs.start(*each.split()), commands[each]) for each in commands]:
        assert (job.wait(), message in job.stderr) == (2, True), job.stderr


UNSAVED_SCRIPT = """
    import atexit
    from shoal._collectives import session
    from shoal.runtime.protocol.commits import Commit, Load, Reserve, Written
    atexit.register(print, "cleaned up")
    sh.init()
    if rank == 0:
        commits = session.commits()
        commits.ask(Load(0, 1))
        os.rename("state", "elsewhere")
        open("state", "w").close()
        commits.ask(Reserve((1, 1), 8, 0, 1))
        commits.ask(Written((1, 1), Commit(1, 1, 8, 0, 0)))
    sh.allreduce(np.ones(1))
"""


@pytest.mark.parametrize(
    "launcher",
    ["python", pytest.param("torchrun --standalone --nproc-per-node=2", marks=pytest.mark.slow)],
)
def test_a_last_snapshot_that_fails_is_not_a_success(jobs, launcher):
    env = {"SHOAL_STATE_DIR": "state"}
    job = jobs.start(*launcher.split(), jobs.script(UNSAVED_SCRIPT), env=env)
    status = job.wait()
    assert "the last commit could not be saved to state: " in job.stderr
    assert status == 74 if launcher == "python" else "exitcode: 74" in job.stderr
    assert "cleaned up" in job.stdout


HOLDING_SCRIPT = """
    from shoal._collectives import session
    from shoal.runtime.protocol.commits import Load, Newest
    sh.init()
    if rank == 0:
        session.commits().ask(Load(0, 1))
        session.commits().ask(Newest())
    sh.allreduce(np.ones(1))
    print("training", flush=True)
    while not os.path.exists("stop"):
        time.sleep(0.05)
"""


@pytest.mark.slow
def test_one_job_at_a_time_whatever_starts_it(jobs):
    def start(*words):
        script = jobs.script(HOLDING_SCRIPT)
        return jobs.start(*words, "python", script, env={"SHOAL_STATE_DIR": "state"})

    def through_join():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = f"--key-file=key -np=1 --loopback --port={port} --linger=0"
        coordinator = jobs.start("shoal", "coordinator", *flags.split())
        coordinator.wait_for("listening")
        return coordinator, start("launch", f"--join=127.0.0.1:{port}", "--key-file=key", "-np=1")

    coordinator, first = through_join()
    first.wait_for("training")
    launchers = [
        "",
        "launch -H localhost:1",
        "torchrun --standalone --nproc-per-node=2 --no-python",
    ]
    for rival in [start(*each.split()) for each in launchers]:
        assert (rival.wait(), rival.stdout) == (1, "")
        assert "another job is using it" in rival.stderr
        rival.wait_until_gone()
    for job in (coordinator, first):
        job.kill()
        job.wait_until_gone()
    (jobs.folder / "stop").touch()
    coordinator, rerun = through_join()
    assert rerun.succeed().stderr.count("starting afresh") == 1
    assert "watching" not in rerun.stderr
    coordinator.succeed()
    assert note_in(jobs.folder / "state")["phase"] == "ended"
