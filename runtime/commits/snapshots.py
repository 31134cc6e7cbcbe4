"""Commits in storage. Each is a folder whose manifest is written last, and is never changed."""

import contextlib
import os
import re
import secrets
import struct
from collections.abc import Callable, Iterator
from typing import IO, Annotated

import msgspec

from shoal.runtime.commits.messages import Commit, Load, Part, aligned
from shoal.runtime.commits.storage import File, SnapshotError, Storage, Torn
from shoal.runtime.commits.vault import Vault
from shoal.runtime.tables import files as table_files
from shoal.runtime.tables.messages import FROM_STORAGE
from shoal.runtime.tables.shelf import Shelf

# Version 2 adds parts and tables. A state with neither is still written as version 1.
FORMAT_VERSION = 2
MANIFEST, TENSORS, OBJECTS = "manifest.json", "tensors.safetensors", "objects.msgpack"

_FOLDER = re.compile(r"commit-(\d{12})-[0-9a-f]{8}")
_KEPT = 2
_PIECE_BYTES = 8 << 20
_LENGTH = struct.Struct("<Q")


class _Version(msgspec.Struct):
    format_version: int


class _Manifest(_Version, omit_defaults=True):
    files: dict[str, File]
    parts: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)] = 0
    table_shards: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)] = 0


class Snapshots:
    """`location` is a path or an fsspec URL. Every method blocks."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._storage = Storage(location)
        self._files, self._root = self._storage.files, self._storage.root

    def write(self, commit: Commit, descriptor: int) -> None:
        """Of a sharded commit, this node's parts. The node that has part 0 adds the rest."""
        folder = self._folder_for(commit)
        parts = [part for part in commit.parts if not part.is_copy]
        try:
            self._files.makedirs(folder, exist_ok=True)
            for part in parts:
                data = _pieces(descriptor, part.offset, part.offset + part.size)
                path = f"{folder}/{_part_name(part.owner)}"
                self._storage.seal(f"{path}.json", self._storage.put(f"{path}.safetensors", data))
            if not commit.part_count or any(part.owner == 0 for part in parts):
                self._write_common(folder, commit, descriptor)
            self._storage.sync_folders(folder, self._root)
        except BaseException:
            with contextlib.suppress(OSError):
                self._files.rm(folder, recursive=True)
            raise
        with contextlib.suppress(FileNotFoundError):  # Another node was pruning too.
            self._prune(commit.sequence)

    def write_tables(self, commit: Commit, shelf: Shelf) -> None:
        """This node's shard, once the shelf has settled on the commit."""
        folder = self._folder_for(commit)
        path = f"{folder}/{_tables_name(commit.shards[0][1])}"
        self._files.makedirs(folder, exist_ok=True)
        data = table_files.dump(shelf.tables_in(commit.shards[0]))
        self._storage.seal(f"{path}.json", self._storage.put(f"{path}.safetensors", data))
        self._storage.sync_folders(folder)

    def load(self, vault: Vault, shelf: Shelf, warn: Callable[[str], None], wish: Load) -> None:
        """Installs the newest good snapshot. If there are only bad ones, that is an error."""
        problems = []
        for sequence, folder in self._listing():
            if wish.before is not None and sequence >= wish.before:
                continue
            try:
                commit, buffer = self._read(sequence, folder, vault, wish)
                vault.install(self._read_tables(commit, folder, shelf, wish), buffer)
            except (SnapshotError, FileNotFoundError) as error:
                warn(f"skipping the snapshot {folder}: {error}")
                problems += [] if isinstance(error, Torn) else [f"{folder}: {error}"]
            else:
                warn(f"resuming from the snapshot {folder}")
                return
        if problems:
            raise SnapshotError(
                "no snapshot can be used; to start afresh, empty the state directory:\n"
                + "\n".join(problems)
            )

    def _folder_for(self, commit: Commit) -> str:
        identity = commit.snapshot_id or secrets.token_hex(4)
        return f"{self._root}/commit-{commit.sequence:012}-{identity}"

    def _write_common(self, folder: str, commit: Commit, descriptor: int) -> None:
        header_end = commit.data_bytes + commit.header_bytes

        def tensors() -> Iterator[bytes]:
            yield _LENGTH.pack(commit.header_bytes)
            yield from _pieces(descriptor, commit.data_bytes, header_end)
            yield from _pieces(descriptor, 0, commit.data_bytes)

        contents = {TENSORS: tensors(), OBJECTS: _pieces(descriptor, header_end, commit.size)}
        files = {
            name: self._storage.put(f"{folder}/{name}", each) for name, each in contents.items()
        }
        version = FORMAT_VERSION if commit.part_count else 1
        self._storage.seal(
            f"{folder}/{MANIFEST}", _Manifest(version, files, commit.part_count, commit.shard_count)
        )

    def _listing(self) -> list[tuple[int, str]]:
        """Newest first."""
        try:
            paths = [path.rstrip("/") for path in self._files.ls(self._root, detail=False)]
        except FileNotFoundError:
            return []
        matches = ((_FOLDER.fullmatch(path.rpartition("/")[2]), path) for path in paths)
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def _manifest(self, folder: str) -> _Manifest:
        if (
            version := self._storage.parse(folder, MANIFEST, _Version).format_version
        ) > FORMAT_VERSION:
            raise SnapshotError(
                f"it has format version {version}, and this Shoal reads up to {FORMAT_VERSION}"
            )
        manifest = self._storage.parse(folder, MANIFEST, _Manifest)
        if manifest.files.keys() != {TENSORS, OBJECTS}:
            raise SnapshotError("its manifest is corrupt: it lists the wrong files")
        if manifest.parts:
            present = {path.rpartition("/")[2] for path in self._files.ls(folder, detail=False)}
            names = [
                *map(_part_name, range(manifest.parts)),
                *map(_tables_name, range(manifest.table_shards)),
            ]
            for name in names:
                if f"{name}.json" not in present:
                    raise Torn(f"it is torn: it has no {name}")
        return manifest

    def _read(self, sequence: int, folder: str, vault: Vault, wish: Load) -> tuple[Commit, int]:
        manifest = self._manifest(folder)
        files, parts = manifest.files, {}
        tensor_bytes = files[TENSORS].size - _LENGTH.size
        end = max(0, tensor_bytes) + files[OBJECTS].size
        for owner in range(wish.node, manifest.parts, wish.nodes):
            name = f"{_part_name(owner)}.safetensors"
            files[name] = self._storage.parse(folder, f"{_part_name(owner)}.json", File)
            parts[name] = Part(owner, aligned(end), files[name].size)
            end = aligned(end) + files[name].size
        for name, expected in files.items():
            if (size := self._files.size(f"{folder}/{name}")) != expected.size:
                raise SnapshotError(f"{name} is corrupt: it has {size} bytes, not {expected.size}")
        buffer = vault.blank(end)
        descriptor = vault.descriptors[buffer]
        with self._storage.checked(folder, TENSORS, files) as (file, note):
            note(prefix := file.read(_LENGTH.size))
            header_bytes = min(int.from_bytes(prefix, "little"), max(0, tensor_bytes))
            _copy_in(file, note, descriptor, tensor_bytes - header_bytes, header_bytes)
            _copy_in(file, note, descriptor, 0, tensor_bytes - header_bytes)
        for name, start in (
            {OBJECTS: tensor_bytes} | {n: p.offset for n, p in parts.items()}
        ).items():
            with self._storage.checked(folder, name, files) as (file, note):
                _copy_in(file, note, descriptor, start, files[name].size)
        sizes = (tensor_bytes - header_bytes, header_bytes, files[OBJECTS].size)
        return Commit(0, sequence, *sizes, manifest.parts, tuple(parts.values())), buffer

    def _read_tables(self, commit: Commit, folder: str, shelf: Shelf, wish: Load) -> Commit:
        count = self._manifest(folder).table_shards
        shards = tuple((FROM_STORAGE, number) for number in range(wish.node, count, wish.nodes))
        shelf.keep_only(())
        for shard in shards:
            stem = _tables_name(shard[1])
            name, expected = (
                f"{stem}.safetensors",
                self._storage.parse(folder, f"{stem}.json", File),
            )
            with self._storage.checked(folder, name, {name: expected}) as (file, note):
                if (size := self._files.size(f"{folder}/{name}")) != expected.size:
                    raise SnapshotError(
                        f"{name} is corrupt: it has {size} bytes, not {expected.size}"
                    )

                def read(size: int) -> bytes:
                    note(data := file.read(size))
                    return data

                try:
                    table_files.load(read, size, shelf, shard)
                except ValueError as error:
                    raise SnapshotError(f"{name} is corrupt: {error}") from None
        return msgspec.structs.replace(commit, shard_count=count, shards=shards)

    def _prune(self, sequence: int) -> None:
        """Leaves alone what is newer than `sequence`, and what this version cannot read."""
        kept = 0
        for number, folder in self._listing():
            if number > sequence:
                continue
            try:
                self._manifest(folder)
                kept += 1
                is_spare = kept > _KEPT
            except Torn:
                is_spare = number < sequence
            except SnapshotError:
                is_spare = False
            if is_spare:
                # The manifest goes first, so that an interruption leaves it torn and not corrupt.
                with contextlib.suppress(FileNotFoundError):
                    self._files.rm(f"{folder}/{MANIFEST}")
                self._files.rm(folder, recursive=True)


def _part_name(owner: int) -> str:
    return f"shards-{owner:05}"


def _tables_name(shard: int) -> str:
    return f"tables-{shard:05}"


def _pieces(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, _PIECE_BYTES):
        yield os.pread(descriptor, min(_PIECE_BYTES, end - offset), offset)


def _copy_in(
    file: IO[bytes], note: Callable[[bytes], None], descriptor: int, start: int, size: int
) -> None:
    for offset in range(0, size, _PIECE_BYTES):
        note(piece := file.read(min(_PIECE_BYTES, size - offset)))
        os.pwrite(descriptor, piece, start + offset)
