"""The parsers of bytes and text."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.launcher.output.lines import MAX_LINE_BYTES, LogLines, TerminalLines
from shoal.runtime.base.machine import available_memory, cgroup_quotas
from shoal.runtime.daemon.workers import last_words
from shoal.runtime.protocol import wire
from shoal.runtime.protocol.stdio import Display, Notice, Output

TEXTS = st.lists(st.sampled_from([b"\r", b"\n", b"\x1b[A", b"\x1b[", b"ab", b"\xff"])).map(b"".join)


def in_pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def lines_of(splitter, pieces):
    return [line for piece in [*pieces, b""] for line in splitter.feed(piece)]


@given(TEXTS, st.integers(1, 5))
def test_lines_do_not_depend_on_how_the_bytes_arrive(text, size):
    for splitter in (LogLines, TerminalLines):
        whole = lines_of(splitter(), [text] if text else [])
        assert lines_of(splitter(), in_pieces(text, size)) == whole


@given(TEXTS)
def test_a_log_keeps_every_byte(text):
    assert b"".join(lines_of(LogLines(), in_pieces(text, 3))) in (text, text + b"\n")


def test_a_terminal_keeps_the_last_drawing():
    lines = TerminalLines()
    assert lines.feed(b"a\r\n\r10%\r20%") == [b"a"]
    assert lines.live == [b"20%"]
    assert lines.feed(b"\r100%\n\n") == [b"100%", b""]


@pytest.mark.parametrize("splitter", [LogLines, TerminalLines])
def test_an_endless_line_is_broken(splitter):
    assert len(splitter().feed(b"x" * (MAX_LINE_BYTES + 1))) == 1


def test_last_words():
    first = b"Traceback (most recent call last):\n  a\nKeyError"
    second = b"Traceback (most recent call last):\n  b\nOSError"
    chain = first + b"\n\nDuring handling of the above exception, another occurred:\n\n" + second
    assert last_words(b"noise\n" + first + b"\nlogged\nand survived\n" + second + b"\n") == second
    assert last_words(b"noise\n 10%\r" + chain) == chain
    assert last_words(b"line\n" * 50) == b"\n".join([b"line"] * 10)


@given(st.lists(st.binary()), st.integers(1, 40))
def test_messages_survive_any_chunking(payloads, size):
    sent = [Output(1, "stderr", payload) for payload in payloads]
    decoder = wire.Decoder(Display)
    pieces = in_pieces(b"".join(map(wire.encode, sent)), size)
    assert [message for piece in pieces for message in decoder.feed(piece)] == sent


@given(st.integers(0, 30), st.binary(min_size=1, max_size=4))
def test_a_damaged_message_raises_nothing_but_a_protocol_error(position, damage):
    frame = bytearray(wire.encode(Notice("some text")))
    frame[position : position + len(damage)] = damage
    with contextlib.suppress(wire.ProtocolError):
        assert isinstance(wire.Decoder(Display).decode(frame), Notice)


def test_cpu_quotas_of_all_enclosing_groups_count(tmp_path):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/cpu.max").write_text("250000 100000\n")
    (tmp_path / "pod/job/cpu.max").write_text("max 100000\n")
    (tmp_path / "self").write_text("0::/pod/job\n")
    assert cgroup_quotas(tmp_path, tmp_path / "self") == [3]


@pytest.mark.parametrize("limited", ["slurm/job 7/step_0", "slurm/job 7", ""])
def test_limits_at_any_level_of_a_version_1_group_count(tmp_path, limited):
    own = "/slurm/job 7/step_0"
    (tmp_path / "self").write_text(f"5:memory:{own}\n4:cpu,cpuacct:{own}\n3:cpuset:/x\n0::/\n")
    for name, text in {
        "cpu.cfs_quota_us": "-1",
        "cpu.cfs_period_us": "100000",
        "memory.limit_in_bytes": "9223372036854771712",
        "memory.stat": "rss 1\ntotal_rss 300\ntotal_cache 600\ntotal_shmem 100",
    }.items():
        for level in ("", limited):
            (folder := tmp_path / name.split(".")[0] / level).mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    (tmp_path / "cpu" / limited / "cpu.cfs_quota_us").write_text("150000")
    (tmp_path / "memory" / limited / "memory.limit_in_bytes").write_text("1000")
    assert cgroup_quotas(tmp_path, tmp_path / "self") == [2]
    assert available_memory(tmp_path, tmp_path / "self") == 600
