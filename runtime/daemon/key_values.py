"""Keys and values that engines leave for each other, for one generation."""

from collections import defaultdict

from shoal.runtime.daemon.clients import Client
from shoal.runtime.protocol.control import Refusal
from shoal.runtime.protocol.requests import Post


class Board:
    def __init__(self) -> None:
        self._posts: dict[str, Post] = {}
        self._waiting: dict[str, list[Client]] = defaultdict(list)
        self._closed = False

    def put(self, post: Post) -> None:
        self._posts[post.key] = post
        for client in self._waiting.pop(post.key, []):
            client.send(post)

    def look_up(self, key: str, client: Client) -> None:
        if key in self._posts:
            client.send(self._posts[key])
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
