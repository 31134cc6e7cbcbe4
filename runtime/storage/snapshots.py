"""Commits in storage. Each is a folder whose manifest is written last, and is never changed."""

import contextlib
import importlib.util
import itertools
import os
import re
import secrets
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import msgspec

from shoal.runtime.base.location import without_secrets
from shoal.runtime.protocol.commits import Commit, Load, Part, Saved, Size, aligned
from shoal.runtime.protocol.tables import FROM_STORAGE
from shoal.runtime.storage import table_files
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.storage.files import (
    PIECE_BYTES,
    File,
    Progress,
    SnapshotError,
    Storage,
    Torn,
)
from shoal.runtime.storage.shard_store import ShardStore

# Version 2 adds parts and tables. A state with neither is still written as version 1.
FORMAT_VERSION = 2
MANIFEST, TENSORS, OBJECTS = "manifest.json", "tensors.safetensors", "objects.msgpack"

_FOLDER = re.compile(r"commit-(\d{12})-[0-9a-f]{8}")
# Slower nodes may yet finish so many snapshots that are newer than any whole one.
_UNFINISHED_KEPT = 3
_LENGTH = struct.Struct("<Q")


class _Version(msgspec.Struct):
    format_version: int


class Manifest(_Version, omit_defaults=True):
    files: dict[str, File]
    parts: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)] = 0
    table_shards: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)] = 0
    step: Size | None = None
    time: float | None = None


class Snapshots:
    """`location` is a path or an fsspec URL. Every method blocks.

    `guard` raises if the storage may no longer be changed on a commit's behalf.
    """

    def __init__(self, location: str, guard: Callable[[Commit], None] = lambda _: None) -> None:
        self._location, self._guard = without_secrets(location).rstrip("/"), guard
        self._known_whole: set[str] = set()
        self.storage = _open_storage(location)
        self._root = self.storage.root.rstrip("/")

    def write(
        self, commit: Commit, descriptor: int, progress: Progress | None = None
    ) -> Saved | None:
        """Of a sharded commit, this node's parts. The node that has part 0 adds the rest.

        Returns the snapshot if that has made it whole. After a failure it may be called again.
        """
        folder, progress = self._folder_for(commit), progress or Progress()
        self._guard(commit)
        self.storage.make_folder(folder)
        present = self.storage.names(folder) if commit.snapshot_id else []
        own = [part for part in commit.parts if not part.is_copy]
        parts = [part for part in own if f"{_part_name(part.owner)}.json" not in present]
        adds_rest = not commit.part_count or any(part.owner == 0 for part in own)
        adds_rest &= MANIFEST not in present
        progress.total = sum(part.size for part in parts) + adds_rest * (commit.size + _LENGTH.size)
        try:
            for part in parts:
                data = _pieces(descriptor, part.offset, part.offset + part.size)
                self._write_part(commit, f"{folder}/{_part_name(part.owner)}", data, progress)
            if adds_rest:
                self._write_common(folder, commit, descriptor, progress)
        except BaseException:
            if not commit.snapshot_id:  # Otherwise the folder has other nodes' parts too.
                with contextlib.suppress(Exception):
                    self.storage.remove_folder(folder)
            raise
        return self._finish(commit.sequence, folder)

    def write_tables(
        self, commit: Commit, shard_store: ShardStore, progress: Progress
    ) -> Saved | None:
        """This node's shard, once the shard store has settled on the commit."""
        folder, tables = self._folder_for(commit), shard_store.tables_in(commit.shards[0])
        progress.total = table_files.size_of(tables)
        self._guard(commit)
        self.storage.make_folder(folder)
        stem = f"{folder}/{_tables_name(commit.shards[0][1])}"
        self._write_part(commit, stem, table_files.dump(tables), progress)
        return self._finish(commit.sequence, folder)

    def load(
        self,
        checkpoints: InMemoryCheckpoints,
        shard_store: ShardStore,
        warn: Callable[[str], None],
        wish: Load,
        progress: Progress | None = None,
    ) -> Saved | None:
        """Installs the newest good snapshot. If there are only bad ones, that is an error."""
        problems, progress = [], progress or Progress()
        for sequence, folder in self.listing():
            if wish.before is not None and sequence >= wish.before:
                continue
            is_bad_for_all = True
            try:
                manifest = self.manifest(folder)
                is_bad_for_all = not manifest.parts
                commit, buffer = self._read(sequence, folder, manifest, checkpoints, wish, progress)
                commit = self._read_tables(commit, folder, manifest, shard_store, wish, progress)
                saved = self._describe(sequence, folder, manifest)
            except (SnapshotError, FileNotFoundError) as error:
                if wish.node == 0 or not is_bad_for_all:
                    warn(f"skipping the snapshot {self.url_of(folder)}: {error}")
                problems += [] if isinstance(error, Torn) else [f"{self.url_of(folder)}: {error}"]
            else:
                checkpoints.install(commit, buffer)
                step = "" if saved.step is None else f", at step {saved.step}"
                warn(f"resuming from the snapshot {saved.location}{step}")
                return saved
        if problems:
            raise SnapshotError(
                "no snapshot can be used; to start afresh, empty the state directory:\n"
                + "\n".join(problems)
            )
        return None

    def prune(self, commit: Commit, keep: int) -> None:
        """Leaves alone what is newer than the commit, and what this version cannot read."""
        sequence, whole, unfinished = commit.sequence, 0, 0
        for number, folder in self.listing():
            if number > sequence:
                continue
            try:
                if folder not in self._known_whole:
                    self.manifest(folder)
                    self._known_whole.add(folder)
                whole += 1
                is_spare = whole > keep
            except Torn:
                unfinished += 1
                is_spare = number < sequence and (whole > 0 or unfinished > _UNFINISHED_KEPT)
            except SnapshotError:
                is_spare = False
            if is_spare:
                self._guard(commit)
                self._known_whole.discard(folder)
                # The manifest goes first, so that an interruption leaves it torn and not corrupt.
                self.storage.remove(f"{folder}/{MANIFEST}")
                self.storage.remove_folder(folder)

    def listing(self) -> list[tuple[int, str]]:
        """Each one's sequence number and folder, newest first."""
        matches = filter(None, map(_FOLDER.fullmatch, self.storage.names(self._root)))
        return sorted(((int(each[1]), f"{self._root}/{each[0]}") for each in matches), reverse=True)

    def url_of(self, folder: str) -> str:
        return self._location + folder.removeprefix(self._root)

    def manifest(self, folder: str) -> Manifest:
        """Raises Torn unless the snapshot is whole."""
        if (
            version := self.storage.parse(folder, MANIFEST, _Version).format_version
        ) > FORMAT_VERSION:
            raise SnapshotError(
                f"it has format version {version}, and this Shoal reads up to {FORMAT_VERSION}"
            )
        manifest = self.storage.parse(folder, MANIFEST, Manifest)
        if manifest.files.keys() != {TENSORS, OBJECTS}:
            raise SnapshotError("its manifest is corrupt: it lists the wrong files")
        if manifest.parts:
            present = set(self.storage.names(folder))
            names = [
                *map(_part_name, range(manifest.parts)),
                *map(_tables_name, range(manifest.table_shards)),
            ]
            for name in names:
                if f"{name}.json" not in present:
                    raise Torn(f"it is torn: it has no {name}")
        return manifest

    def files_in(self, folder: str, manifest: Manifest, owners: range) -> dict[str, File]:
        """The common files, and then these ranks' parts, all of which have the right size."""
        files = dict(manifest.files)
        for stem in map(_part_name, owners):
            files[f"{stem}.safetensors"] = self.storage.parse(folder, f"{stem}.json", File)
        for name, expected in files.items():
            self._check_size(folder, name, expected)
        return files

    def _read(
        self,
        sequence: int,
        folder: str,
        manifest: Manifest,
        checkpoints: InMemoryCheckpoints,
        wish: Load,
        progress: Progress,
    ) -> tuple[Commit, int]:
        """All but the tables, into a blank buffer."""
        owners = range(wish.node, manifest.parts, wish.nodes)
        files, parts = self.files_in(folder, manifest, owners), {}
        tensor_bytes = max(0, files[TENSORS].size - _LENGTH.size)
        end = tensor_bytes + files[OBJECTS].size
        for owner in owners:
            name = f"{_part_name(owner)}.safetensors"
            parts[name] = Part(owner, aligned(end), files[name].size)
            end = aligned(end) + files[name].size
        progress.done, progress.total = 0, sum(each.size for each in files.values())
        buffer = checkpoints.blank(end)
        descriptor = checkpoints.descriptors[buffer]
        with self.storage.checked(folder, TENSORS, files[TENSORS], progress) as read:
            header_bytes = min(int.from_bytes(read(_LENGTH.size), "little"), tensor_bytes)
            _copy_in(read, descriptor, tensor_bytes - header_bytes, header_bytes)
            _copy_in(read, descriptor, 0, tensor_bytes - header_bytes)
        for name, start in (
            {OBJECTS: tensor_bytes} | {n: p.offset for n, p in parts.items()}
        ).items():
            with self.storage.checked(folder, name, files[name], progress) as read:
                _copy_in(read, descriptor, start, files[name].size)
        sizes = (tensor_bytes - header_bytes, header_bytes, files[OBJECTS].size)
        placed = (manifest.parts, tuple(parts.values()))
        return Commit(0, sequence, *sizes, *placed, step=manifest.step), buffer

    def _folder_for(self, commit: Commit) -> str:
        identity = commit.snapshot_id or secrets.token_hex(4)
        return f"{self._root}/commit-{commit.sequence:012}-{identity}"

    def _write_part(
        self, commit: Commit, stem: str, data: Iterable[bytes], progress: Progress
    ) -> None:
        file = self.storage.put(f"{stem}.safetensors", data, progress)
        self._guard(commit)
        self.storage.seal(f"{stem}.json", file)

    def _write_common(
        self, folder: str, commit: Commit, descriptor: int, progress: Progress
    ) -> None:
        header_end = commit.data_bytes + commit.header_bytes
        tensors = itertools.chain(
            [_LENGTH.pack(commit.header_bytes)],
            _pieces(descriptor, commit.data_bytes, header_end),
            _pieces(descriptor, 0, commit.data_bytes),
        )
        contents = {TENSORS: tensors, OBJECTS: _pieces(descriptor, header_end, commit.size)}
        files = {
            name: self.storage.put(f"{folder}/{name}", each, progress)
            for name, each in contents.items()
        }
        version = FORMAT_VERSION if commit.part_count else 1
        manifest = Manifest(
            version, files, commit.part_count, commit.shard_count, commit.step, time.time()
        )
        self._guard(commit)
        self.storage.seal(f"{folder}/{MANIFEST}", manifest)

    def _finish(self, sequence: int, folder: str) -> Saved | None:
        self.storage.sync_folders(folder, self._root)
        try:
            return self._describe(sequence, folder, self.manifest(folder))
        except Torn:
            return None

    def _describe(self, sequence: int, folder: str, manifest: Manifest) -> Saved:
        written = manifest.time or self.storage.modified(f"{folder}/{MANIFEST}")
        return Saved(sequence, manifest.step, written, self.url_of(folder))

    def _check_size(self, folder: str, name: str, expected: File) -> None:
        if (size := self.storage.size(f"{folder}/{name}")) != expected.size:
            raise SnapshotError(f"{name} is corrupt: it has {size} bytes, not {expected.size}")

    def _read_tables(
        self,
        commit: Commit,
        folder: str,
        manifest: Manifest,
        shard_store: ShardStore,
        wish: Load,
        progress: Progress,
    ) -> Commit:
        count = manifest.table_shards
        shards = tuple((FROM_STORAGE, number) for number in range(wish.node, count, wish.nodes))
        shard_store.keep_only(())
        for shard in shards:
            stem = _tables_name(shard[1])
            name, expected = f"{stem}.safetensors", self.storage.parse(folder, f"{stem}.json", File)
            self._check_size(folder, name, expected)
            progress.total += expected.size
            with self.storage.checked(folder, name, expected, progress) as read:
                try:
                    table_files.load(read, expected.size, shard_store, shard)
                except ValueError as error:
                    raise SnapshotError(f"{name} is corrupt: {error}") from None
        return msgspec.structs.replace(commit, shard_count=count, shards=shards)


def _part_name(owner: int) -> str:
    return f"shards-{owner:05}"


def _tables_name(shard: int) -> str:
    return f"tables-{shard:05}"


def _pieces(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, PIECE_BYTES):
        yield os.pread(descriptor, min(PIECE_BYTES, end - offset), offset)


def _copy_in(read: Callable[[int], bytes], descriptor: int, start: int, size: int) -> None:
    for offset in range(0, size, PIECE_BYTES):
        os.pwrite(descriptor, read(min(PIECE_BYTES, size - offset)), start + offset)


def _open_storage(location: str) -> Storage:
    if not location.startswith(("s3://", "s3a://")):
        return Storage(location)
    if not importlib.util.find_spec("s3fs"):
        raise ImportError("S3 needs the package s3fs on every node; run: pip install s3fs")
    from shoal.runtime.storage.s3 import S3Storage

    return S3Storage(location)
