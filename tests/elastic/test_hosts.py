"""Elastic jobs on hosts in network namespaces, whose packets can be dropped."""

import re
import signal

import pytest

from support.jobs import wait_until
from support.network import ADDRESSES, IPV6


@pytest.mark.slow
def test_hosts_that_vanish_or_cannot_reach_each_other_are_evicted_and_come_back(training, lab, on):
    flags = "--min-np 1 -H a:1,b:1,c:1 --heartbeat-timeout 3 --blacklist-cooldown-range 0.1 0.5"
    # Each step is mostly a transfer between the nodes, so that is where they get stuck.
    command = training.command(hook="hvd.allreduce(torch.ones(10**6))", width=3000)
    job = on("head", "launch", *flags.split(), "--start-timeout=5", *command)
    training.wait_for_steps(job, 3)
    survivors = {training.member(job, rank)[0] for rank in (1, 2)}
    lab.firewall("a", "drop")
    training.wait_for_steps(job, 2)
    assert "lost a: silent for 3 s" in job.stderr
    assert {training.member(job, rank)[0] for rank in (0, 1)} == survivors
    lab.firewall("a", "")
    training.wait_for_steps(job, 3)
    lab.firewall("b", f"ip saddr {ADDRESSES['c']} drop\nip6 saddr {IPV6['c']} drop")
    training.wait_for_steps(job, 2)
    assert re.search(r"lost c: [bc] cannot reach [bc]", job.stderr)
    training.finish(job, size=2)


@pytest.mark.slow
def test_nodes_join_a_coordinator_that_restarts_and_no_partition_trains_twice(training, lab, on):
    def coordinator():
        flags = (
            "--key-file key -np 3 --min-np 1 --heartbeat-timeout 3 --linger 1000 --state-dir notes"
        )
        started = on("head", "shoal", "coordinator", *flags.split())
        started.wait_for("listening")
        return started

    def node(host, *before):
        flags = "--join head --key-file key -np 1 --commit-interval 1000 --grace-period 20"
        return on(host, *before, "launch", *flags.split(), *command)

    def hosts_of(coordinator):
        asked = on("head", "shoal", "drain", "none", f"--job={coordinator.process.pid}")
        asked.wait()
        return asked.stderr

    command, first = training.command(), coordinator()
    as_process_1 = ["unshare", "--pid", "--fork", "--mount-proc"]
    a, b, c = node("a"), node("b", *as_process_1), node("c")
    training.wait_for_steps(a, 3)
    assert len(list(training.folder.glob("notes/begun-*"))) == 1
    first.process.kill()
    first.wait()
    training.wait_for_steps(a, 3, count=30)

    # The new coordinator hears only a minority, and must leave the others to train.
    lab.firewall("head", f"ip saddr {{ {ADDRESSES['a']}, {ADDRESSES['b']} }} drop")
    second = coordinator()
    second.wait_for("for a majority of the last generation's nodes")
    training.wait_for_steps(a, 3)
    lab.firewall("head", "")
    wait_until(lambda: "it has a, b, c" in hosts_of(second), "a and b to register again")
    assert len(training.entries(a, b, c)) == 3

    (launcher,) = [each for each in b.processes() if each.ppid() == b.process.pid]
    launcher.send_signal(signal.SIGTERM)
    assert b.wait() == 75
    training.wait_for_steps(a, 2)
    assert training.repeated_steps() == 0

    # A node that is cut off stops, and joins as a new one when it is back.
    lab.firewall("c", "drop")
    training.wait_for_steps(a, 1)
    assert len(training.entries(c)) == 2
    lab.firewall("c", "")
    c.wait_for("joining again")
    training.wait_for_steps(a, 2)
    training.finish(a, c, size=2)
    assert node("b").succeed().stdout == ""
    second.process.terminate()
    assert second.wait() == 0
    assert not list(training.folder.glob("notes/*"))


@pytest.mark.slow
def test_a_large_state_crosses_a_slow_link_once(training, lab, on, discovery):
    discovery("echo a")
    command = training.command(extra="big=torch.ones(64 << 20)", hook="assert state.big[-1] == 1")
    job = on("head", "launch", "--min-np=1", *discovery.flags, *command)
    training.wait_for_steps(job, 1)
    sent = lab.bytes_sent("a")
    with lab.shaped("a", "1gbit"):
        discovery("echo a; echo b:2")
        job.wait_for("training on 3 ranks after a resize")
    assert 1 < (lab.bytes_sent("a") - sent) / (256 << 20) < 1.2
    assert re.search(r"regroup [\d.]+ s, transfer [\d.]+ s, restore [\d.]+ s", job.stderr)
    training.finish(job, size=3)
