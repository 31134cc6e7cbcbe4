"""Snapshots on a real S3 server."""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import s3fs

from shoal.runtime.storage.files import Progress
from shoal.runtime.storage.snapshots import Snapshots
from support.jobs import wait_until
from support.s3 import BUCKET, Proxy, Server
from support.stores import Nodes

pytestmark = pytest.mark.xdist_group("lab")
# Three whole parts, and a short one.
DATA = random.Random(0).randbytes(25 << 20)


@pytest.fixture(scope="session")
def server():
    if reason := Server.why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    # For good, since a store's threads outlast the test that gave them credentials.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with Server() as started:
        yield started


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as started:
        yield started


@pytest.fixture
def node(server, proxy, monkeypatch):
    with Nodes() as nodes:

        def make(path, user=None, scheme="s3"):
            for name, value in server.environment(proxy.port, user).items():
                monkeypatch.setenv(name, value)
            return nodes(f"{scheme}://{path}")

        yield make


def test_parts_travel_together_and_broken_ones_again_for_a_role_with_one_prefix(
    server, proxy, node
):
    user, together, turns = server.user_limited_to("team"), threading.Barrier(4), itertools.count()

    def on_request(line):
        if "/tensors.safetensors?" in line and "partNumber" in line:
            if (turn := next(turns)) < 4:
                together.wait(20)
            if turn in (1, 2, 4):
                raise ConnectionResetError

    proxy.on_request = on_request
    first = node(f"{BUCKET}/team/run", user)
    first.store.check()
    assert first.load() is None
    first.commit(1, DATA)
    assert first.store.flush(100)
    assert (together.broken, next(turns), "cannot write" in first.said) == (False, 7, False)
    for step in (2, 3):
        first.commit(step, DATA[step:] if step == 3 else b"small")
        assert first.store.flush(100)
    assert len(server.listing(f"{BUCKET}/team/run/", "--recursive")) == 2 * 3 + 1

    second = node(f"{BUCKET}/team/run", user)
    assert second.load() == DATA[3:]
    with pytest.raises(RuntimeError, match="another job is using it"):
        node(f"{BUCKET}/team/run", user).load()
    with pytest.raises(OSError, match=f"--state-dir s3://{BUCKET}/other: Access Denied"):
        node(f"{BUCKET}/other", user).store.check()


@pytest.mark.slow
def test_an_outage_costs_neither_the_snapshot_nor_the_resumption(proxy, node):
    def hang_up(line):
        raise ConnectionResetError

    def mend_once_it_says(text, speaker):
        wait_until(lambda: text in speaker.said, lambda: speaker.said)
        proxy.on_request = lambda line: None

    (first := node(f"{BUCKET}/outage")).load()
    proxy.on_request = hang_up
    first.commit(1)
    mend_once_it_says("cannot write a snapshot", first)
    assert first.store.flush(100)
    proxy.on_request, second = hang_up, node(f"{BUCKET}/outage")
    threading.Thread(target=mend_once_it_says, args=("cannot reach", second)).start()
    assert second.load() == b"state"


def test_abandoned_uploads_are_aborted(server, proxy, node):
    def unfinished():
        return server.listing(path, "--incomplete")

    def die_midway(*_):
        yield DATA
        proxy.on_request = on_request
        raise MemoryError

    def on_request(line):
        if line.startswith("DELETE") and is_cut_off:
            raise ConnectionResetError

    only = node(f"{BUCKET}/abandoned")
    snapshots = Snapshots(f"s3://{BUCKET}/abandoned")
    path = f"{snapshots.storage.root}/commit-{1:012}-0000000a/tensors.safetensors"
    for is_cut_off in (False, True):
        proxy.on_request = lambda line: None
        with pytest.raises(MemoryError):
            snapshots.storage.put(path, die_midway(), Progress())
        assert len(unfinished()) == is_cut_off
    proxy.on_request = lambda line: None
    only.commit(2)
    assert only.store.flush(100)
    assert (unfinished(), len(server.listing(f"{BUCKET}/abandoned/"))) == ([], 2)


def test_memory_for_parts_is_bounded_while_the_server_stalls(proxy, node):
    arrived, taken, let_go = [], [], threading.Event()

    def on_request(line):
        if "partNumber" in line:
            arrived.append(line)
            let_go.wait()

    def pieces():
        for _ in range(18):
            taken.append(let_go.is_set())
            yield DATA[: 8 << 20]

    def release():
        wait_until(lambda: len(arrived) >= 16, "the parts")
        let_go.set()

    node(BUCKET)
    proxy.on_request = on_request
    threading.Thread(target=release).start()
    Snapshots(f"s3://{BUCKET}").storage.put(f"{BUCKET}/bounded", pieces(), Progress())
    assert taken == 16 * [False] + 2 * [True]


def test_other_object_stores_go_through_fsspec_alone(server, node, monkeypatch):
    """S3 stands in for them, under another name."""

    class Other(s3fs.S3FileSystem):
        protocol, cachable = "gs", False

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Other)
    first = node(f"{BUCKET}/other", scheme="gs")
    first.store.check()
    for step in (1, 2, 3):
        first.commit(step, b"at %d" % step)
        assert first.store.flush(100)
    assert node(f"{BUCKET}/other", scheme="gs").load() == b"at 3"
    with pytest.raises(OSError, match="bucket does not exist"):
        node("tpyo/run", scheme="gs").store.check()
    assert (server.listing(""), len(server.listing(f"{BUCKET}/other/"))) == ([BUCKET], 3)


def test_what_is_refused_before_training(server, jobs):
    (jobs.folder / "hidden").mkdir()
    (jobs.folder / "hidden/sitecustomize.py").write_text("import sys; sys.modules['s3fs'] = None")
    launch, run = "launch -np=1 --state-dir={} true", f"s3://{BUCKET}/run"
    coordinator = "shoal coordinator --key-file=key -np=1 --loopback --state-dir={}"
    started = [
        (message, jobs.start(*command.split(), env=server.environment() | change))
        for message, command, change in [
            ("the bucket tpyo does not exist", launch.format("s3://tpyo/run"), {}),
            ("the bucket tpyo does not exist", coordinator.format("s3://tpyo/run"), {}),
            ("Access Key Id you provided", launch.format(run), {"AWS_ACCESS_KEY_ID": "nobody"}),
            ("pip install s3fs", launch.format(run), {"PYTHONPATH": "hidden"}),
        ]
    ]
    for message, job in started:
        assert (job.wait(), message in job.stderr) == (2, True), job.stderr
    assert server.listing("") == [BUCKET]


@pytest.mark.slow
def test_a_job_with_no_launcher_saves_at_exit_to_a_server_that_has_a_name(server, training, jobs):
    env = server.environment() | {"SHOAL_STATE_DIR": f"s3://{BUCKET}/alone"}
    env["AWS_ENDPOINT_URL"] = f"http://localhost:{server.port}"
    (training.folder / "stop").touch()
    jobs.start(*training.command(width=200_000), env=env).succeed()
    rerun = jobs.start(*training.command(width=200_000), env=env).succeed()
    assert training.entries(rerun)[0][-1] == 8


def listener_on(lab, host, port):
    """A socket on that host's own loopback."""
    ours, theirs = socket.socketpair()
    code = (
        f"import socket; made = socket.create_server(('127.0.0.1', {port})); "
        "socket.send_fds(socket.socket(fileno=0), [b'.'], [made.fileno()])"
    )
    with ours, theirs:
        subprocess.run(lab.on(host, sys.executable, "-c", code), stdin=theirs, check=True)
        return socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])


@pytest.mark.slow
def test_daemons_on_other_hosts_save_and_resume_with_the_launchers_credentials(
    server, lab, training, jobs
):
    env = server.environment(9000, user := server.user_limited_to("remote"))
    flags = f"-H a:1,b:1 --state-dir s3://{BUCKET}/remote --grace-period 60 --heartbeat-timeout 30"
    command = lab.on("head", "launch", *flags.split(), *training.command(kind="ShardedOptimizer"))
    with contextlib.ExitStack() as proxies:
        for host in ("head", "a", "b"):
            proxies.enter_context(Proxy(server.port, listener=listener_on(lab, host, 9000)))
        job = jobs.start(*command, env=env)
        training.wait_for_steps(job, 2)
        for pid in set().union(*map(lab.processes, ("head", "a", "b"))):
            with contextlib.suppress(psutil.NoSuchProcess):
                assert user[1] not in " ".join(psutil.Process(pid).cmdline())
        rival = jobs.start(*command, env=env)
        assert (rival.wait(), "another job is using it" in rival.stderr) == (2, True), rival.stderr
        job.process.terminate()
        assert (job.wait(), job.stderr.count("starting afresh")) == (75, 1), job.stderr
        last = training.steps()[-1][0]
        rerun = jobs.start(*command, env=env)
        training.finish(rerun, size=2)
    assert training.entries(rerun)[0][-1] == last
    assert rerun.stderr.count(f"resuming from the snapshot s3://{BUCKET}/remote/commit-") == 1
    assert f", at step {last}\n" in rerun.stderr
    assert "sign of life" not in rerun.stderr
    lab.wait_until_clean()
