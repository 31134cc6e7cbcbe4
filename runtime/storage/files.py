"""Files at a path or an fsspec URL, written durably and read against their checksums."""

import contextlib
import errno
import hashlib
import os
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import msgspec

from shoal.runtime.base.location import is_in_bucket
from shoal.runtime.protocol.commits import Size

T = TypeVar("T")

PIECE_BYTES = 8 << 20
_MAX_NOTE_BYTES = 1 << 20


class SnapshotError(Exception):
    pass


class Torn(SnapshotError):
    """Its writer never finished."""


class Overtaken(Exception):
    """A write was called off, in favour of a newer commit."""


class File(msgspec.Struct):
    size: Size
    sha256: str


class Progress:
    """One thread counts the bytes, and others look."""

    def __init__(self) -> None:
        self.done = self.total = 0
        self.is_overtaken = False

    def __str__(self) -> str:
        return f"{self.done / 2**20:,.1f} of {self.total / 2**20:,.1f} MiB"


class Storage:
    """Every method blocks. A *note* is a small file that appears whole or not at all."""

    def __init__(self, location: str, **options: object) -> None:
        import fsspec

        self.files, self.root = fsspec.url_to_fs(location, use_listings_cache=False, **options)
        self._is_local = getattr(self.files, "local_file", False)
        self._is_in_bucket = is_in_bucket(location)

    def check(self) -> None:
        """Raises unless snapshots can be written, found and pruned."""
        self.make_folder(self.root)
        probe = f"{self.root}/probe-{secrets.token_hex(4)}"
        self.write_note(probe, b"")
        try:
            self.names(self.root)
            self.read_note(probe)
        finally:
            self.remove(probe)

    def make_folder(self, folder: str) -> None:
        # Object stores need no folders, and asking for one would make a mistyped bucket.
        if not self._is_in_bucket:
            try:
                self.files.makedirs(folder, exist_ok=True)
            except FileExistsError:
                raise NotADirectoryError(f"{folder} is a file") from None

    def names(self, folder: str) -> list[str]:
        try:
            paths = self.files.ls(folder, detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def size(self, path: str) -> int:
        return int(self.files.size(path))

    def modified(self, path: str) -> float:
        try:
            return float(self.files.modified(path).timestamp())
        except NotImplementedError:
            return 0.0

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.files.rm(path)

    def remove_folder(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # Another node may be at it too.
            self.files.rm(folder, recursive=True)

    def read_note(self, path: str) -> bytes:
        with self.files.open(path, "rb") as file:
            return bytes(file.read(_MAX_NOTE_BYTES))

    def write_note(self, path: str, data: bytes) -> None:
        if self._is_in_bucket:
            self.files.pipe_file(path, data)
        else:
            draft = f"{path}.{secrets.token_hex(4)}.partial"
            self._write(draft, iter([data]), Progress())
            (os.replace if self._is_local else self.files.mv)(draft, path)

    def seal(self, path: str, description: object) -> None:
        self.write_note(path, msgspec.json.format(msgspec.json.encode(description)))

    def parse(self, folder: str, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.read_note(f"{folder}/{name}"), type=kind)
        except FileNotFoundError:
            raise Torn("it is torn: it has no manifest") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise SnapshotError(f"its manifest is corrupt: {error}") from None

    def put(self, path: str, pieces: Iterable[bytes], progress: Progress) -> File:
        """If it fails, it leaves nothing behind."""
        digest, size = hashlib.sha256(), 0

        def hashed() -> Iterator[bytes]:
            nonlocal size
            for piece in pieces:
                if progress.is_overtaken:
                    raise Overtaken
                digest.update(piece)
                size += len(piece)
                yield piece

        self._write(path, hashed(), progress)
        return File(size, digest.hexdigest())

    @contextlib.contextmanager
    def checked(
        self, folder: str, name: str, expected: File, progress: Progress
    ) -> Iterator[Callable[[int], bytes]]:
        """Gives a function that reads so many bytes. All must be read."""
        digest, rest = hashlib.sha256(), memoryview(b"")

        def read(size: int) -> bytes:
            nonlocal rest
            taken = []
            while size and (rest := rest or memoryview(next(pieces, b""))):
                taken.append(rest[:size])
                rest, size = rest[size:], size - len(taken[-1])
            digest.update(data := b"".join(taken))
            progress.done += len(data)
            return data

        with contextlib.closing(self._read(f"{folder}/{name}", expected.size)) as pieces:
            yield read
        if digest.hexdigest() != expected.sha256:
            raise SnapshotError(f"{name} is corrupt: its checksum is wrong")

    def sync_folders(self, *folders: str) -> None:
        for folder in folders if self._is_local else ():
            descriptor = os.open(folder, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Some network file systems cannot.
                os.fsync(descriptor)
            os.close(descriptor)

    def _write(self, path: str, pieces: Iterator[bytes], progress: Progress) -> None:
        try:
            with self.files.open(path, "wb") as file:
                for piece in pieces:
                    file.write(piece)
                    progress.done += len(piece)
                if self._is_local:
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            with contextlib.suppress(Exception):
                self.remove(path)
            raise

    def _read(self, path: str, size: int) -> Generator[bytes, None, None]:
        with self.files.open(path, "rb") as file:
            for _ in range(0, size, PIECE_BYTES):
                yield file.read(PIECE_BYTES)


def reason_for(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def is_hopeless(error: BaseException) -> bool:
    """Whether waiting is unlikely to mend it."""
    kinds = (PermissionError, NotADirectoryError, ImportError, SnapshotError)
    return isinstance(error, kinds) or getattr(error, "errno", None) == errno.EROFS
