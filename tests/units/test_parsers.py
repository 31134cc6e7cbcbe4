"""Damaged input either parses, or raises the parser's own error. FUZZ_CASES sets how much."""

import contextlib
import io
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.launcher.hosts import lists
from shoal.runtime.protocol import requests, stdio, wire
from shoal.runtime.protocol.commits import Load, Reserve
from shoal.runtime.protocol.control import Contact
from shoal.runtime.protocol.elastic import Directive, ElasticOrder, Formation, Status
from shoal.runtime.storage import table_files
from shoal.runtime.storage.arena import SharedArena
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.storage.files import SnapshotError
from shoal.runtime.storage.shard_store import ShardStore
from shoal.runtime.storage.snapshots import MANIFEST, Snapshots

(SNAPSHOT,) = (Path(__file__).parents[1] / "elastic" / "snapshot_v2").iterdir()
many = settings(max_examples=int(os.environ.get("FUZZ_CASES", 200)))


@st.composite
def damaged(draw, sound):
    data = bytearray(sound)
    insertions = st.binary(max_size=3) | st.sampled_from([b"9" * 30, b"-", b"[", b":", b"=", b"1"])
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 3))] = draw(insertions)
    return bytes(data)


@pytest.fixture(scope="module")
def shard_store():
    return ShardStore(SharedArena())


@many
@given(damaged(b"a slots=2 # b\r\nme@[fd00::3]:8\nc 4 port=22\nd max_slots=3 user=x\n"))
def test_hostfiles_and_discovery_output(data):
    for parse in (lists.parse_host_list, lambda text: lists.parse_lines(text, "hosts")):
        with contextlib.suppress(ValueError):
            for host in parse(data.decode(errors="replace")):
                assert not host.name.startswith("-")
                assert host.name.split() == [host.name]


CONTACT = Contact(["10.0.0.1"], 1, b"token", 2, b"key", "machine")
CONVERSATIONS = {
    "worker": (requests.WorkerRequest, [Reserve((1, 2), 300, 4, 5), requests.Set("k", b"v", 1)]),
    "launcher": (stdio.Display, [stdio.Output(3, "stdout", b"text"), stdio.Notice("words")]),
    "daemon": (ElasticOrder, [Directive(5.0, None), Formation(2, [0], [], CONTACT)]),
    "coordinator": (Status, [Status("host", 8, CONTACT, [], 1, reached={1: ["10.0.0.2"]})]),
}


@pytest.mark.parametrize("peer", CONVERSATIONS)
@many
@given(st.data())
def test_control_messages(peer, choices):
    kinds, sound = CONVERSATIONS[peer]
    decoder, stream = wire.Decoder(kinds), b"".join(map(wire.encode, sound))
    assert decoder.feed(stream) == sound
    data = choices.draw(damaged(stream))
    with contextlib.suppress(wire.ProtocolError):
        for message in decoder.feed(data[:9]) + decoder.feed(data[9:]):
            assert wire.encode(decoder.decode(frame := wire.encode(message))) == frame


@many
@given(damaged((SNAPSHOT / "tables-00000.safetensors").read_bytes()))
def test_table_files(shard_store, data):
    shard_store.keep_only(())
    file = io.BytesIO(data)
    with contextlib.suppress(ValueError):
        table_files.load(file.read, len(data), shard_store, (0, 0))
        assert all(each.table.fresh_count <= len(data) for each in shard_store.tables_in((0, 0)))


@many
@given(damaged((SNAPSHOT / MANIFEST).read_bytes()))
def test_manifests(tmp_path_factory, shard_store, data):
    folder = tmp_path_factory.getbasetemp() / "fuzzed" / SNAPSHOT.name
    shutil.copytree(SNAPSHOT, folder, dirs_exist_ok=True)
    (folder / MANIFEST).write_bytes(data)
    checkpoints, notes = InMemoryCheckpoints(0, False), []
    with contextlib.suppress(SnapshotError):
        Snapshots(str(folder.parent)).load(checkpoints, shard_store, notes.append, Load(0, 1))
    for descriptor in checkpoints.descriptors:
        os.close(descriptor)
    assert notes[0].startswith("resuming" if checkpoints.newest else "skipping")
