"""Carries the tables through commits and resizes. All ranks call each function together."""

import secrets
import weakref
from collections.abc import Sequence
from typing import Protocol

from shoal._collectives import handles, session
from shoal._collectives.meeting import meet
from shoal._collectives.objects import allgather_object
from shoal._tables import servers
from shoal.runtime.protocol.commits import Commit, Newest
from shoal.runtime.protocol.tables import Request, SettleTables, ShardName


class User(Protocol):
    """Something in a worker that has work on its way to the tables, or copies of their rows."""

    def _flush(self) -> None:
        """Sends all that is pending, and waits for it."""

    def _refresh(self) -> None:
        """Takes in the tables' present values."""

    def _forget(self) -> None:
        """The tables have been rolled back, and the handles may be another generation's."""

    def _publish(self) -> None:
        """All ranks have the same model, which the tables must agree with."""


users: weakref.WeakSet[User] = weakref.WeakSet()


def quiesce() -> None:
    for user in list(users):
        user._flush()
    meet("the last pushes before a commit")
    for user in list(users):
        user._refresh()


def replicate(
    replica_holders: Sequence[set[int]], held: Sequence[Commit | None]
) -> tuple[ShardName, ...]:
    """Given each node's replica holders and newest commit, returns this node's shards."""
    tables = servers.current()
    shards = {node: (tables.layout, number) for number, node in enumerate(tables.nodes)}
    own = shards[tables.own_node]
    if session.place_in_node()[0] == 0:
        followers: dict[bool, list[int]] = {}
        for holder in replica_holders[tables.own_node]:
            has_copy = (commit := held[holder]) is not None and own in commit.shards
            followers.setdefault(has_copy, []).append(holder)
        for has_copy, nodes in followers.items():
            _send_rows(own, nodes, only_fresh=has_copy)
    meet("the copies of the tables")
    return own, *(
        shards[node] for node, each in enumerate(replica_holders) if tables.own_node in each
    )


def _send_rows(shard: ShardName, nodes: list[int], only_fresh: bool) -> None:
    """Each piece travels while the next is read."""
    tables = servers.current()
    under_way: list[int] = []
    for spec in session.commits().list_tables().get(shard, ()):
        for ids, rows in tables.own_rows(shard, spec, only_fresh):
            request = Request(shard, spec, "write", len(ids))
            handles.wait_for_all(under_way)
            under_way = [h for node in nodes for h in tables.send(node, request, ids, rows, None)]
    handles.wait_for_all(under_way)


def settle() -> None:
    """Call this once the commit is whole on every node."""
    if session.place_in_node()[0] == 0:
        session.commits().ask(SettleTables(rolls_back=False))
    meet("the commit of the tables")


def roll_back() -> None:
    """To the nodes' newest commit. If its shards do not fit these nodes, it deals the rows out."""
    for user in list(users):
        user._forget()
    meet("the last pushes before a rollback")
    is_first, commits = session.place_in_node()[0] == 0, session.commits()
    commit = commits.ask(SettleTables(rolls_back=True) if is_first else Newest())[0].commit
    assert commit
    everyone = allgather_object((commit.shards, secrets.randbits(62)), "the tables' shards")
    by_node = [everyone[ranks[0]][0] for ranks in session.nodes().nodes]
    owners = {shards[0]: node for node, shards in enumerate(by_node) if shards}
    if len(owners) == commit.shard_count == len(by_node) and min(owners)[0] >= 0:
        servers.install(min(owners)[0], [owners[shard] for shard in sorted(owners)])
        return
    tables = servers.install(everyone[0][1], range(len(by_node)))
    holders = {shard: node for node, shards in enumerate(by_node) for shard in shards} | owners
    for shard, specs in commits.list_tables().items() if is_first else ():
        for spec in specs if holders.get(shard) == tables.own_node else ():
            for ids, rows in tables.own_rows(shard, spec, only_fresh=False):
                tables.write(spec, ids, rows)
    meet("the tables' new shards")


def publish() -> None:
    for user in list(users):
        user._forget()
        if session.rank() == 0:
            user._publish()
    meet("the tables' first values")
    for user in list(users):
        user._refresh()
