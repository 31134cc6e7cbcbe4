import subprocess
import sys

import pexpect
import pyte
import pytest

from shoal.launcher.output.console import Console
from shoal.runtime.protocol.stdio import Output
from support.jobs import TIMEOUT, wait_until


class Terminal:
    """A job in a pseudo-terminal, and the screen that a user would see."""

    def __init__(self, jobs, ranks, source, *flags):
        command = ["-np", str(ranks), *flags, sys.executable, jobs.script(source)]
        self.child = pexpect.spawn("launch", command, cwd=jobs.folder, dimensions=(30, 70))
        self.screen = pyte.Screen(70, 30)
        self._stream = pyte.ByteStream(self.screen)

    def rows(self):
        try:
            while True:
                self._stream.feed(self.child.read_nonblocking(1 << 16, 0))
        except (pexpect.TIMEOUT, pexpect.EOF):
            return [row.rstrip() for row in self.screen.display if row.strip()]

    def wait_for(self, condition):
        wait_until(
            lambda: condition(self.rows()), lambda: "another screen:\n" + "\n".join(self.rows())
        )

    def finish(self):
        self.wait_for(lambda _: not self.child.isalive())
        return self.child.exitstatus


@pytest.fixture
def terminal(jobs, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    opened = []
    yield lambda *arguments: opened.append(Terminal(jobs, *arguments)) or opened[-1]
    for each in opened:
        each.child.close(force=True)


def test_any_bytes_arrive_whole_and_prefixed(jobs):
    job = jobs.launch(
        3,
        r"""
        for number in range(3000):
            os.write(1, b"%d \xff\x00\xc3" % rank)
            os.write(1, b"\xa9 {%s} " + b"%d\n" % number)
        sys.stdout.write("x" * 300_000 + "\r\n\nno newline")
        print("trouble", file=sys.stderr)
        """,
    ).succeed()
    lines = job.raw_stdout.split(b"\n")
    assert len(lines) == 3 * 3003 + 1
    for rank in range(3):
        prefix = b"[%d]<stdout>:" % rank
        numbered = [b"%d \xff\x00\xc3\xa9 {%%s} %d" % (rank, number) for number in range(3000)]
        expected = [*numbered, b"x" * 300_000 + b"\r", b"", b"no newline"]
        assert [line[len(prefix) :] for line in lines if line.startswith(prefix)] == expected
    assert sorted(job.stderr.splitlines()) == [f"[{rank}]<stderr>:trouble" for rank in range(3)]


def test_show_ranks(jobs):
    job = jobs.start("launch", "-np", "6", "--show-ranks", "0, 3-4", "echo", "hi").succeed()
    assert sorted(job.stdout.splitlines()) == [f"[{rank}]<stdout>:hi" for rank in (0, 3, 4)]


def test_progress_bars_redraw_in_place_below_other_output(terminal, jobs):
    shown = terminal(
        2,
        """
        from tqdm import tqdm
        sh.init()
        for epoch in tqdm(range(2), desc="epochs", mininterval=0):
            for step in tqdm(range(20), desc="steps", mininterval=0, leave=False):
                if (epoch, step) == (1, 10):
                    print("halfway")
                    while not os.path.exists("go"):
                        time.sleep(0.01)
        """,
    )

    def is_halfway(rows):
        bars = [row.split("|")[0] for row in rows[-4:]]
        names = ["epochs:  50%", "steps:  50%"]
        return bars == [f"[{rank}]<stderr>:{name}" for rank in range(2) for name in names]

    shown.wait_for(lambda rows: is_halfway(rows) and sum("halfway" in row for row in rows) == 2)
    (jobs.folder / "go").touch()
    assert shown.finish() == 0
    rows = shown.rows()
    assert sum("epochs: 100%" in row for row in rows) == 2
    assert not any("steps" in row or "50%" in row for row in rows), rows


def test_breakpoints_take_turns_at_the_terminal(terminal):
    shown = terminal(
        3,
        """
        sh.init()
        secret = 100 + rank
        if rank > 0:
            breakpoint()
            secret += 10
        print(sh.allreduce(np.array(secret), op=sh.Sum))
        """,
        *("--show-ranks", "0"),
    )

    def type_at_prompt(line):
        shown.wait_for(lambda rows: rows and rows[-1].endswith("(Pdb)"))
        rank, prompts = int(shown.rows()[-1][1]), "".join(shown.rows()).count(f"(Pdb) {line}")
        shown.child.sendline(line)
        shown.wait_for(lambda rows: "".join(rows).count(f"(Pdb) {line}") > prompts)
        return rank

    served = set()
    for _ in range(2):
        rank = type_at_prompt("print(secret)")
        assert type_at_prompt("secret = 0") == type_at_prompt("continue") == rank
        assert f"[{rank}]<pdb>:{100 + rank}" in shown.rows()
        served.add(rank)
    assert served == {1, 2}
    assert shown.finish() == 0
    assert shown.rows()[-1] == "[0]<stdout>:120"


def test_ctrl_c_at_a_prompt_ends_the_job(terminal):
    shown = terminal(1, "breakpoint()\npass", "--grace-period", "0.5")
    shown.wait_for(lambda rows: rows and rows[-1].endswith("(Pdb)"))
    shown.child.sendintr()
    assert shown.finish() == 130


def test_a_breakpoint_reads_piped_input_and_quits_at_its_end(jobs):
    job = jobs.launch(1, "breakpoint()\nprint('unreachable')", stdin=subprocess.PIPE)
    job.process.communicate(b"p 6 * 7\n", TIMEOUT)
    assert "[0]<pdb>:42" in job.stdout
    assert job.lines(0) in ([], [""])
    assert job.wait() != 0


def test_the_launchers_own_line_is_not_joined_to_a_progress_bar_in_a_log(capfd):
    console = Console(timestamps=False)
    console.show([Output(0, "stderr", b"\r10%\r20%")])
    for _ in range(2):
        console.say(b"shoal: news")
    assert capfd.readouterr().err.endswith("10%\r\nshoal: news\nshoal: news\n")
