"""Keys and values that engines leave for each other, for one generation."""

from collections import defaultdict

from shoal.runtime.daemon.clients import Client
from shoal.runtime.protocol.control import Refusal
from shoal.runtime.protocol.requests import Set


class KeyValueStore:
    def __init__(self) -> None:
        self._entries: dict[str, Set] = {}
        self._waiting: dict[str, list[Client]] = defaultdict(list)
        self._closed = False

    def put(self, entry: Set) -> None:
        self._entries[entry.key] = entry
        for client in self._waiting.pop(entry.key, []):
            client.send(entry)

    def look_up(self, key: str, client: Client) -> None:
        if key in self._entries:
            client.send(self._entries[key])
        elif self._closed:
            client.send(Refusal(-1, "the generation has ended"))
        else:
            self._waiting[key].append(client)

    def close(self) -> None:
        self._closed = True
        while self._waiting:
            key, clients = self._waiting.popitem()
            for client in clients:
                self.look_up(key, client)
