"""Real workers hang, and are replaced or end the job."""

import re
import socket
import subprocess

import pytest

from shoal._elastic.delays import expect_delay

# COMMUNICATE is a step's communication, and FAULT runs before it.
SCRIPT = """
import ctypes
from shoal._elastic.delays import expect_delay
from shoal._elastic.loop import run
from shoal.common.elastic import ObjectState

def hold_the_gil():
    mutex = ctypes.create_string_buffer(64)
    while True:
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)

def sleep_for_ever():
    time.sleep(1000)

def once(name="done"):
    return not os.path.exists(name) and not open(name, "w").close()

def ring():
    graph = dict(src_weights={(sh.rank() - 1) % sh.size(): 0.5}, self_weight=0.5)
    for _ in range(sh.size() if sh.size() > 1 else 0):
        sh.neighbor_allreduce(np.ones(2), dst_weights=[(sh.rank() + 1) % sh.size()], **graph)

@run
def train(state):
    while state.step < 10:
        if state.step == 5:
            FAULT
        COMMUNICATE
        state.step += 1
        state.commit()

sh.init()
train(state := ObjectState(step=0))
print("finished at", state.step)
"""


def script(fault, communicate="sh.allreduce(np.ones(2), name='sum')"):
    return SCRIPT.replace("FAULT", fault).replace("COMMUNICATE", communicate)


@pytest.fixture
def launch(jobs):
    def start(ranks, fault, flags, *communicate):
        return jobs.launch(ranks, script(fault, *communicate), "--hang-timeout=2", *flags.split())

    return start


def blamed(job):
    return re.findall(r"shoal: (ranks? [\d, -]+) on \S+ hung: ", job.stderr)


@pytest.mark.parametrize(
    ("hosts", "victim", "how"),
    [
        ("localhost:3", 0, "hold_the_gil"),
        ("127.0.0.1:2,127.0.0.2:1", 2, "sleep_for_ever"),
        ("127.0.0.1:1,127.0.0.2:2", 0, "sleep_for_ever"),
    ],
)
def test_a_hung_rank_is_shown_and_replaced(launch, hosts, victim, how):
    job = launch(3, f"if sh.rank() == {victim} and once(): {how}()", f"--min-np=3 -H {hosts}")
    assert job.succeed().stdout.count("finished at 10") == 3
    assert blamed(job) == [f"rank {victim}"]
    warning, _, verdict = job.stderr.partition(" hung: ")
    assert "which counts as a hang at 2 s" in warning
    assert f"in {how}" in verdict
    assert "hung, and was killed by SIGKILL" in verdict


@pytest.mark.parametrize(
    "communicate",
    [
        "ring()",
        "[sh.allreduce(np.ones(2), process_set=s) for s in sets if s.included()]",
    ],
)
def test_in_a_chain_of_waits_only_the_last_rank_is_blamed(launch, communicate):
    fault = "sets = [sh.add_process_set(each) for each in ([1, 2], [0, 1])]; "
    fault += "sh.rank() == 2 and once() and sleep_for_ever()"
    flags = "--min-np=3 -H 127.0.0.1:2,127.0.0.2:1"
    job = launch(3, fault, flags, f"state.step == 5 and {communicate}")
    assert blamed(job.succeed()) == ["rank 2"]


def test_a_rank_that_hangs_while_the_others_regroup_is_replaced(launch):
    fault = "[lambda: 0, sleep_for_ever, lambda: os._exit(1)][sh.rank() * once(str(sh.rank()))]()"
    job = launch(3, f"sh.barrier(); {fault}", "--min-np=3").succeed()
    assert blamed(job) == ["rank 1"]
    assert "in the regrouping" in job.stderr


def test_a_coordinator_on_its_own_has_a_rank_replaced(jobs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--key-file=key -np=2 --loopback --port={port} --linger=0 --hang-timeout=2"
    coordinator = jobs.start("shoal", "coordinator", *flags.split())
    coordinator.wait_for("listening")
    source = script("if sh.rank() == 1 and once(): sleep_for_ever()")
    node = jobs.launch(2, source, f"--join=127.0.0.1:{port}", "--key-file=key")
    assert node.succeed().stdout.count("finished at 10") == 2
    assert blamed(coordinator.succeed()) == ["rank 1"]


def test_a_rank_at_a_debuggers_prompt_does_not_hang(jobs):
    flags = ["--hang-timeout=2", "--stall-check-warning-time-seconds=3"]
    source = script("if sh.rank() == 1: breakpoint()")
    job = jobs.launch(2, source, *flags, stdin=subprocess.PIPE)
    job.wait_for("stall warning")
    job.process.communicate(b"continue\n")
    assert blamed(job.succeed()) == []


def test_hanging_again_and_again_ends_the_job(launch):
    job = launch(2, "if sh.rank() == 1: sleep_for_ever()", "--min-np=2 --grace-period=1")
    assert job.wait() == 1
    assert "3 hangs in a row" in job.report


@pytest.mark.parametrize("flags", ["", "--min-np=1"])
def test_a_deadlock_ends_the_job_with_every_stack(launch, flags):
    fault = "sh.allreduce(np.ones(2), name=f'only {sh.rank()}')"
    job = launch(2, fault, f"{flags} --grace-period=1 -H 127.0.0.1:1,127.0.0.2:1")
    assert job.wait() == 1
    assert job.report.startswith("all ranks hung")
    assert 'allreduce "only 0" lacks rank 1' in job.report
    assert re.search(r"the stacks of ranks 0, 1:.*name=f'only", job.stderr, re.DOTALL)


def test_ranks_that_all_stand_still_are_shown_and_left_alone(launch, jobs):
    job = launch(2, "while not os.path.exists('go'): time.sleep(0.1)", "")
    job.wait_for("all ranks may hang")
    (jobs.folder / "go").touch()
    assert "os.path.exists('go')" in job.succeed().stderr


@pytest.mark.parametrize(("restarts", "status"), [(0, 1), (1, 0)])
def test_a_job_of_fixed_size_ends_or_restarts(launch, restarts, status):
    job = launch(2, "if sh.rank() == 1 and once(): hold_the_gil()", f"--max-restarts={restarts}")
    assert job.wait() == status
    assert "in hold_the_gil" in job.stderr
    assert job.report.startswith("rank 1 on localhost hung")


def test_a_declared_delay_is_no_hang_until_its_own_limit(training):
    hook = """if hvd.rank() == 0 and state.steps == 3 and not os.path.exists("done"):
        open("done", "w").close()
        with elastic.expect_delay():
            time.sleep(4)
        print("past the first")
        with elastic.expect_delay(4):
            time.sleep(1000)"""
    job = training.launch("-np 2 --min-np 1 --hang-timeout 3", hook=hook)
    job.wait_for("rank 0 on localhost hung: the others waited 4 s")
    assert "past the first" in job.stdout
    training.wait_for_steps(job, 2)
    training.finish(job, size=2)


@pytest.mark.parametrize("seconds", [0, -1, float("nan")])
def test_a_delay_must_be_above_zero(seconds):
    with pytest.raises(ValueError, match="above zero"), expect_delay(seconds):
        pass
