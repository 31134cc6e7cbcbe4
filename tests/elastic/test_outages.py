"""Connections are reset and the network goes away, while every process lives."""

import re
import subprocess

import psutil
import pytest

from support.jobs import wait_until
from support.network import run

TWO_NODES = ["-H", "127.0.0.1:1,127.0.0.2:1"]
# Of steps quicker than 25 ms, only some get a bookmark.
# The daemons' engines take the first, and the workers' the second.
LARGE = "[hvd.allreduce(torch.ones(n)) for n in (100_000, 900_000)]; time.sleep(0.04)"

# Small collectives through the hub, and point-to-point messages through the mesh.
COUNTER = """
    sh.init()
    step = 0
    while not sh.broadcast_object(os.path.exists("stop")):
        step += 1
        assert sh.allreduce(np.array([step + rank]), op=sh.Sum) == 2 * step + 1
        assert (sh.neighbor_allgather(np.full(20_000, step + rank)) == step + 1 - rank).all()
        if sh.broadcast_object(os.path.exists("large")):
            sh.allreduce(np.ones(10**6))
            print("large")
        print("step")
"""


def connections(lab):
    """The local and the far port of each end on the head node."""
    shown = run(*lab.on("head", "ss", "-tnH", "state", "established")).stdout
    return sorted(re.findall(r":(\d+) +\S+:(\d+) *$", shown, re.MULTILINE))


def reset(lab, ports):
    chosen = "sport = :{} and dport = :{}".format(*ports)
    return run(*lab.on("head", "ss", "-KH", "state", "established", chosen)).stdout


def go_on(job, text="step", count=20):
    enough = job.stdout.count(text) + count
    wait_until(lambda: job.stdout.count(text) >= enough or job.process.poll(), lambda: job.stderr)
    assert job.process.poll() is None, job.stderr


def test_a_job_of_fixed_size_loses_no_message_to_resets(lab, on, jobs):
    job = on("head", "launch", *TWO_NODES, "python", jobs.script(COUNTER))
    go_on(job)
    assert len(connections(lab)) == 2 * 5  # Two to the launcher, one to the hub, two of the mesh.
    resets = 0
    for number in range(30):
        ends = connections(lab)
        resets += bool(reset(lab, ends[number % len(ends)]))
        go_on(job)
    assert resets > 20
    # The workers' exits are reported while the launcher's connections are down.
    lab.firewall("head", "ip protocol tcp reject with tcp reset")
    wait_until(lambda: not connections(lab), "every connection's end")
    (jobs.folder / "stop").touch()
    lab.firewall("head", "")
    job.succeed()


@pytest.mark.parametrize("first", ["pass", "import torch"], ids=["daemons", "workers"])
def test_a_job_of_fixed_size_names_both_nodes_if_its_engine_is_cut_off(lab, on, jobs, first):
    job = on("head", "launch", *TWO_NODES, "python", jobs.script(f"    {first}{COUNTER}"))
    go_on(job)
    others = connections(lab)
    (jobs.folder / "large").touch()
    go_on(job, "large", 4)
    assert reset(lab, next(each for each in connections(lab) if each not in others))
    assert job.wait() == 1
    assert re.search(
        r"127.0.0.(\d) lost its connection to 127.0.0.(?!\1)\d: it was reset", job.stderr
    )


def test_an_elastic_job_redoes_no_step_after_resets_and_a_blackout(training, lab, on, jobs):
    flags = ["--min-np=1", "--heartbeat-timeout=3", "--commit-interval=1000", "--event-log=log"]
    job = on("head", "launch", *flags, *TWO_NODES, *training.command(hook=LARGE))
    training.wait_for_steps(job, 2)
    for number in range(24):
        ends = connections(lab)
        reset(lab, ends[number % len(ends)])
        training.wait_for_steps(job, 2, count=5)
    assert re.search(r"shoal: 127.0.0.\d lost its connection to 127.0.0.\d", job.stderr)
    assert "lost its connection to" in (jobs.folder / "log").read_text()
    lab.firewall("head", "drop")
    job.wait_for("since no other node has the training state")
    job.wait_for("no word from the coordinator", 2)
    lab.firewall("head", "")
    training.wait_for_steps(job, 2)
    training.finish(job, size=2)
    assert len({entry[0] for entry in training.entries(job)}) == 2
    assert training.repeated_steps() == 0


@pytest.mark.slow
def test_hosts_whose_lease_runs_out_wait_for_the_launcher(training, lab, on):
    flags = "--min-np 2 -H a:1,b:1 --heartbeat-timeout 2 --state-dir state --commit-interval 1000"
    job = on("head", "launch", *flags.split(), *training.command(hook=LARGE))
    training.wait_for_steps(job, 2)
    lab.firewall("head", "drop")
    # Other nodes could have resumed from a snapshot by now, so these stop, and save.
    wait_until(
        lambda: any(
            f'"step": {training.steps()[-1][0]}' in each.read_text()
            for each in training.folder.glob("state/commit-*/manifest.json")
        ),
        "a snapshot of the last step",
    )
    lab.firewall("head", "")
    training.wait_for_steps(job, 2)
    training.finish(job, size=2)
    assert len({entry[0] for entry in training.entries(job)}) == 2


@pytest.mark.slow
def test_the_only_state_outlives_a_reset_of_ssh_but_no_daemon_outlives_the_launcher(
    training, lab, on
):
    flags = "--min-np 2 -H a:2 --heartbeat-timeout 3 --blacklist-cooldown-range 0.1 0.5"
    job = on("head", "launch", "--preload=torch", *flags.split(), *training.command())
    training.wait_for_steps(job, 2)
    _, daemon = training.member(job, 0)
    assert run(*lab.on("head", "ss", "-KH", "state", "established", "dport = :22")).stdout
    job.wait_for("a drains and starts again")
    wait_until(lambda: not psutil.pid_exists(daemon), "the first daemon's end")
    training.wait_for_steps(job, 2)
    assert training.repeated_steps() == 0
    worker, daemon = training.member(job, 0)
    job.process.kill()
    wait_until(lambda: not any(map(psutil.pid_exists, (worker, daemon))), "the second's end")


@pytest.mark.slow
def test_an_address_that_only_some_nodes_reach_is_given_up(lab, on, jobs):
    private = [("a", "10.200.0.1/24", "dev", "eth0"), ("b", "10.200.0.2/24", "dev", "ens5")]
    source = """
        import shoal.torch as hvd
        hvd.init()
        print("sum", hvd.elastic.run(lambda _: sh.allreduce(np.ones(10**6), op=sh.Sum)[-1])(
            hvd.elastic.ObjectState()
        ))
    """
    for host, *address in private:
        run(*lab.on(host, "ip", "address", "add", *address))
    try:
        flags = ["--min-np=3", "-H", "a:1,b:1,c:1", "--heartbeat-timeout=3"]
        job = on("head", "launch", *flags, "python", jobs.script(source)).succeed()
    finally:
        for host, *address in private:
            run(*lab.on(host, "ip", "address", "delete", *address))
    assert job.stdout.count("sum 3.0") == 3
    # Which of the two was given its private address depends on who reported first.
    assert re.search(r"c cannot reach [ab] at 10.200.0.[12], so all will use 10.213", job.stderr)
    assert job.stderr.count("after a fault") <= 6, job.stderr
    assert "lost" not in job.stderr


def test_nodes_join_a_coordinator_whose_name_has_only_an_ipv6_address(on, jobs):
    flags = ["--key-file=key", "--min-np=1", "--linger=0"]
    coordinator = on("head", "shoal", "coordinator", *flags)
    coordinator.wait_for("listening")
    script = jobs.script("sh.init(); print('size', sh.size())")
    node = on("a", "launch", "--join=head6", "--key-file=key", "-np=1", "python", script)
    assert "size 1" in node.succeed().stdout
    coordinator.succeed()


@pytest.mark.parametrize("fatal", ["elsewhere", "in_gloo"])
def test_an_exception_on_a_thread_of_gloos_does_not_abort_the_process(jobs, fatal):
    """But the script's own groups fail as they always do."""
    code = """
        #include <stdexcept>
        #include <thread>
        namespace gloo { struct IoException {}; }
        extern "C" void in_gloo() { std::thread([] { throw gloo::IoException(); }).detach(); }
        extern "C" void elsewhere() { std::thread([] { throw std::logic_error("a bug"); }).join(); }
    """
    command = ["g++", "-shared", "-fPIC", "-o", jobs.folder / "throws.so", "-xc++", "-"]
    subprocess.run(command, input=code.encode(), check=True)
    source = f"""
        import ctypes, resource, threading
        from shoal.runtime import _core
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        library = ctypes.CDLL("./throws.so")
        engine = lambda: (_core.contain_gloo_exceptions(), library.in_gloo())
        threading.Thread(target=engine).start()
        while not _core.contained_gloo_exceptions():
            time.sleep(0.01)
        print("alive", flush=True)
        if {fatal == "elsewhere"}:
            _core.contain_gloo_exceptions()
        library.{fatal}()
        signal.pause()
    """
    job = jobs.start("python", jobs.script(source))
    assert (job.wait(), job.stdout) == (-6, "alive\n")
    assert ("a bug" if fatal == "elsewhere" else "gloo::IoException") in job.stderr
