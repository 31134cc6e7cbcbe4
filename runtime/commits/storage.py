"""Files at a path or an fsspec URL, written durably and read against their checksums."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

import fsspec
import msgspec

from shoal.runtime.commits.messages import Size

T = TypeVar("T")

_MAX_MANIFEST_BYTES = 1 << 20


class SnapshotError(Exception):
    pass


class Torn(SnapshotError):
    """Its writer never finished."""


class File(msgspec.Struct):
    size: Size
    sha256: str


class Storage:
    def __init__(self, location: str) -> None:
        self.files, self.root = fsspec.url_to_fs(location, use_listings_cache=False)
        self._is_local = getattr(self.files, "local_file", False)

    def check(self) -> None:
        """Raises unless snapshots can be written."""
        self.files.makedirs(self.root, exist_ok=True)
        probe = f"{self.root}/probe-{secrets.token_hex(4)}"
        self.files.pipe_file(probe, b"")
        self.files.rm(probe)

    def seal(self, path: str, description: object) -> None:
        self.put(f"{path}.partial", iter([msgspec.json.format(msgspec.json.encode(description))]))
        self.files.mv(f"{path}.partial", path)

    def parse(self, folder: str, name: str, kind: type[T]) -> T:
        try:
            with self.files.open(f"{folder}/{name}", "rb") as file:
                return msgspec.json.decode(file.read(_MAX_MANIFEST_BYTES), type=kind)
        except FileNotFoundError:
            raise Torn("it is torn: it has no manifest") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise SnapshotError(f"its manifest is corrupt: {error}") from None

    @contextlib.contextmanager
    def checked(
        self, folder: str, name: str, files: dict[str, File]
    ) -> Iterator[tuple[IO[bytes], Callable[[bytes], None]]]:
        digest = hashlib.sha256()
        with self.files.open(f"{folder}/{name}", "rb") as file:
            yield file, digest.update
        if digest.hexdigest() != files[name].sha256:
            raise SnapshotError(f"{name} is corrupt: its checksum is wrong")

    def put(self, path: str, pieces: Iterator[bytes]) -> File:
        digest, size = hashlib.sha256(), 0
        with self.files.open(path, "wb") as file:
            for piece in pieces:
                file.write(piece)
                digest.update(piece)
                size += len(piece)
            if self._is_local:
                file.flush()
                os.fsync(file.fileno())
        return File(size, digest.hexdigest())

    def sync_folders(self, *folders: str) -> None:
        for folder in folders if self._is_local else ():
            descriptor = os.open(folder, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Some network file systems cannot.
                os.fsync(descriptor)
            os.close(descriptor)
