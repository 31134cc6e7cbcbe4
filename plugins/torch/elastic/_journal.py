"""The job's line of commits, as one rank writes, fetches and reads it."""

import zlib

import msgspec

from shoal._common import session
from shoal._common.objects import allgather_object
from shoal.runtime.commits.messages import (
    NO_COMMIT,
    Commit,
    Held,
    Name,
    Newest,
    Obtain,
    Reserve,
    Written,
)
from shoal.torch.elastic._packing import Layout, Packed
from shoal.torch.elastic._votes import meet

_SAMPLE_BYTES = 16 << 10


class Journal:
    def __init__(self) -> None:
        # The commit that this rank last wrote or fetched, and a digest of a part of it.
        self.name: Name = NO_COMMIT
        self.mark = 0

    def write(self, packed: Packed, alone: bool = False) -> None:
        """Returns once the commit is whole on every node, or if `alone` on this one."""
        commits, (index, writers) = session.commits(), (0, 1) if alone else session.place_in_node()
        layout, name = Layout.of(packed.tensors), (session.generation(), self.name[1] + 1)
        header, objects = layout.header(), msgspec.msgpack.encode(packed.objects)
        commit = Commit(*name, layout.data_bytes, len(header), len(objects))
        _, memory = commits.ask(Reserve(name, commit.size, layout.bulk_digest(), writers))
        packed.copy_into(memory, layout, index, writers)
        if index == 0:
            memory[layout.data_bytes : commit.size] = header + objects
        commits.ask(Written(name, commit if index == 0 else None))
        if not alone:
            meet("elastic commit")
        self.name = name
        data = memory[: layout.data_bytes]
        self.mark = zlib.crc32(objects + data[:_SAMPLE_BYTES] + data[-_SAMPLE_BYTES:])

    def read(self) -> Packed:
        """Its tensors lie in the node's buffer, and are good until the commit after the next."""
        held, memory = session.commits().ask(Newest())
        assert held.commit
        header_end = held.commit.data_bytes + held.commit.header_bytes
        layout = Layout.parse(memory[held.commit.data_bytes : header_end])
        objects = msgspec.msgpack.decode(
            memory[header_end : held.commit.size], type=dict[str, bytes]
        )
        return Packed(objects, layout.views(memory))

    def fetch(self, is_ahead: bool) -> bool:
        """Brings the newest commit to the nodes that lack it. False if there is none to resume."""
        for or_snapshot in (False, True):
            own, _ = session.commits().ask(Newest(or_snapshot))
            ahead, holdings = zip(
                *allgather_object((is_ahead, own), "elastic commits"), strict=True
            )
            names = [_name(held) for held in holdings]
            if (best := max(names)) != NO_COMMIT:
                break
        self.name = best
        if best == NO_COMMIT or ahead[0]:
            return False
        if min(names) != best:
            if _name(own) != best and session.place_in_node()[0] == 0:
                holders = [held for held in holdings if _name(held) == best]
                holder = holders[session.rank() % len(holders)]
                session.commits().ask(Obtain(holder.commit, holder.source))
            meet("elastic state transfer")
        return True


def _name(held: Held) -> Name:
    return held.commit.name if held.commit else NO_COMMIT
