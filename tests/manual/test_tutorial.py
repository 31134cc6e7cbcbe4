"""The tutorial's script and commands, taken from the page, print what the page shows."""

import re
import shlex
import subprocess

import pytest

from manual.pages import README, code_blocks
from support.jobs import CHECKOUT

TUTORIAL = CHECKOUT / "docs/tutorial.md"
(SCRIPT,) = code_blocks(TUTORIAL, "python")
ALONE, TWO_RANKS, BEFORE_KILL, KILL, AFTER_KILL, TWO_HOSTS = code_blocks(TUTORIAL, "console")
PID = re.compile(r"(?<=\(pid )\d+")
TIMING = re.compile(r"(?<=starts at step )\d+|(?<=survivors' step )\d+|[\d.]+(?= s\b)")


def command(block):
    assert block.startswith("$ ")
    return shlex.split(block.splitlines()[0][2:])


def output(block):
    return block.partition("\n")[2]


def gist(text):
    """The lines, less what differs between runs: their order, repeats, timing and the pids.

    A pid becomes the count of processes that its rank has had, so survivors must be the same.
    """
    lines, processes = set(), {}
    for line in text.splitlines():
        if found := PID.search(line):
            of_rank = processes.setdefault(line.partition("rank")[0], {})
            line = PID.sub(f"#{of_rank.setdefault(found[0], len(of_rank))}", line)
        lines.add(TIMING.sub("N", line))
    return lines


def printed(job):
    return gist(job.succeed().stdout + job.stderr)


@pytest.fixture(autouse=True)
def _saved_script(jobs):
    (jobs.folder / "train.py").write_text(SCRIPT)


@pytest.mark.parametrize("block", [ALONE, TWO_RANKS], ids=["alone", "two ranks"])
def test_one_machine(jobs, block):
    assert printed(jobs.start(*command(block))) == gist(output(block))


def test_a_kill(jobs):
    job = jobs.start(*command(BEFORE_KILL))
    job.wait_for(BEFORE_KILL.splitlines()[-1])
    *kill, shown_pid = command(KILL)
    (start_of_line,) = re.findall(rf"^(.*\(pid ){shown_pid}\)", BEFORE_KILL, re.MULTILINE)
    (pid,) = re.findall(rf"{re.escape(start_of_line)}(\d+)", job.stdout)
    subprocess.run(shlex.join([*kill, pid]), shell=True, check=True, timeout=60)
    assert printed(job) == gist(output(BEFORE_KILL) + AFTER_KILL)


def test_two_hosts(jobs, lab):
    assert printed(jobs.start(*lab.on("head", *command(TWO_HOSTS)))) == gist(output(TWO_HOSTS))
    lab.wait_until_clean()


def test_every_run_shows_the_same_losses():
    runs = [ALONE, TWO_RANKS, BEFORE_KILL + AFTER_KILL, TWO_HOSTS]
    losses = [re.findall(r"step \d+: loss .*", run) for run in runs]
    assert losses[0]
    assert losses == [losses[0]] * len(runs)


def test_the_readme_shows_the_same_recovery():
    assert code_blocks(README, "console") == [BEFORE_KILL + AFTER_KILL]
