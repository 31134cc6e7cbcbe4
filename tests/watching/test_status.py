"""`shoal status`, the metrics, and a live job's event log."""

import json
import os
import signal
import socket
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich import filesize

from support.jobs import wait_until
from support.ranks import logical_nodes

SLOW_THEN_STUCK = """
    from shoal._collectives import session
    def read_a_bad_file():
        signal.pause()
    sh.init()
    print("ready")
    while True:
        time.sleep(0.04 if rank == 2 else 0.005)
        if rank == 1 and os.path.exists("hang"):
            read_a_bad_file()
        sh.allreduce(np.ones(1), name="[bold]\\x1b[2Jloss")
        session.count_step()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
        families = text_string_to_metric_families(reply.read().decode())
        return {(s.name, s.labels.get("rank")): s.value for each in families for s in each.samples}


def status(jobs, job, *flags):
    return jobs.start("shoal", "status", "--job", str(job.process.pid), *flags).succeed().stdout


def test_the_straggler_is_named_and_then_the_stuck_rank_with_its_stack(jobs):
    port = free_port()
    job = jobs.launch(3, SLOW_THEN_STUCK, "-H", logical_nodes([1, 2]), "--metrics-port", str(port))
    job.wait_for("ready", 3)
    survey = wait_until(
        lambda: (seen := json.loads(status(jobs, job, "--json")))["straggler"] == 2 and seen,
        "the straggler",
    )
    assert [node["ranks"] for node in survey["nodes"]] == [[0], [1, 2]]
    assert [rank["pid"] for rank in survey["ranks"]] == [job.worker(rank).pid for rank in range(3)]
    assert all(
        0 < rank["steps_per_second"] < 30 and rank["memory_bytes"] > 1e7 for rank in survey["ranks"]
    )
    metrics = wait_until(
        lambda: ("shoal_rank_cpu_cores", "2") in (seen := scrape(port)) and seen, "metrics"
    )
    assert (metrics["shoal_ranks", None], metrics["shoal_generations_total", None]) == (3, 1)
    listening = [
        c.laddr for c in psutil.Process(job.process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert ("127.0.0.1", port) in listening
    second = jobs.launch(1, "pass", "--metrics-port", str(port))
    assert (second.wait(), "cannot serve metrics" in second.stderr) == (2, True)
    assert jobs.start("shoal", "resize", "2", "--job", str(job.process.pid)).wait() == 1

    (jobs.folder / "hang").touch()
    text = wait_until(lambda: "waiting for" in (seen := status(jobs, job)) and seen, "the wait")
    assert 'waiting for rank 1 in allreduce "[bold]\\x1b[2Jloss"' in text
    assert "in read_a_bad_file" in text.partition("rank 1 is at:")[2]
    job.worker(1).suspend()
    assert "rank 1 is stopped by a signal" in status(jobs, job)
    watching = jobs.start("shoal", "status", "--watch", "--json", "--job", str(job.process.pid))
    watching.wait_for('"generation"', 2)
    job.process.terminate()
    job.wait()
    assert "the job has ended" in watching.succeed().stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_only_the_owner_is_answered(jobs):
    job = jobs.launch(1, "sh.init(); print('ready'); signal.pause()")
    job.wait_for("ready")
    source = f"""
        import argparse, socket
        from shoal.launcher.watch import remote
        from shoal.runtime.protocol.wire import encode
        address = remote.find_job(argparse.ArgumentParser(), {job.process.pid})
        for user in (0, 65534):
            os.seteuid(user)
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect("\\0" + address)
                try:
                    connection.sendall(encode(remote.Look()))
                    print(bool(connection.recv(1)))
                except ConnectionError:
                    print(False)
    """
    assert jobs.start("python", jobs.script(source)).succeed().stdout == "True\nFalse\n"
    job.process.terminate()
    job.wait()


@pytest.mark.slow
def test_an_elastic_jobs_log_and_timeline_tell_of_each_fault(training, jobs):
    log = training.folder / "events.jsonl"
    flags = f"-H {logical_nodes([2, 1])} --min-np 1 --event-log {log} --timeline-filename trace"
    job = training.launch(f"{flags} --blacklist-cooldown-range 900 900")

    def train_on(size):
        training.wait_for_steps(job, size)
        samples = log.read_text().count('"sample"')
        wait_until(lambda: log.read_text().count('"sample"') > samples + 1, "samples")

    train_on(3)
    assert all(
        rank["steps_per_second"] > 0 for rank in json.loads(status(jobs, job, "--json"))["ranks"]
    )
    training.kill(job, 1)
    job.wait_for("after a replacement")
    train_on(3)
    daemons = [training.member(job, rank)[1] for rank in range(3)]
    os.kill(next(each for each in daemons if daemons.count(each) == 1), signal.SIGKILL)
    train_on(2)
    training.finish(job, size=2)
    events = [json.loads(line) for line in log.read_text().splitlines()]
    assert (events[0]["format_version"], events[-1]["status"]) == (1, 0)
    assert [each["size"] for each in events if each["event"] == "generation"] == [3, 2, 3, 2]
    assert [each["cause"] for each in events if each["event"] == "recovery"] == [
        "fault",
        "replacement",
        "fault",
    ]
    jobs.start("shoal", "report", log).succeed()
    page = (jobs.folder / "report.html").read_text()
    assert "was killed by SIGKILL" in page
    sent = [each["sent_bytes"] for each in events if each["event"] == "sample"]
    assert sent == sorted(sent)
    assert f"Sent by all nodes</dt><dd>{filesize.decimal(sent[-1])}<" in page
    assert "the daemon exited with status 137" in page
    jobs.start("shoal", "timeline", "merge", "trace").succeed()
    merged = json.loads((jobs.folder / "timeline.json").read_text())["traceEvents"]
    assert sum(each["name"] == "process_name" for each in merged) == 4
    assert {"REGROUP", "TRANSFER", "RESTORE", "COMMIT", "FORWARD"} < {
        each["name"] for each in merged
    }
