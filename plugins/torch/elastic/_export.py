"""What `shoal export` runs. It keeps and unpickles only the attribute that is asked for."""

import io
import os
import pickle
import signal
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from shoal._elastic.layout import Layout
from shoal._elastic.values import RANKS, STRUCTURE
from shoal.runtime.base.location import without_secrets
from shoal.runtime.protocol.commits import Export
from shoal.runtime.storage.files import PIECE_BYTES, Progress, SnapshotError, reason_for
from shoal.runtime.storage.snapshots import MANIFEST, OBJECTS, Manifest, Snapshots
from shoal.runtime.storage.watchdog import Watchdog
from shoal.torch.elastic._arrays import DTYPES
from shoal.torch.elastic._extras import EXTRAS

_REPORT_INTERVAL = 10.0
_LENGTH_BYTES = 8
# What DistributedDataParallel and torch.compile call the module that they wrap.
_PARALLEL, _COMPILED = "module", "_orig_mod"


class _Unpickler(pickle.Unpickler):
    """`tensors` has shards too, as NAME@OFFSETS. Each is let go once it is in its whole."""

    def __init__(self, data: bytes, tensors: dict[str, Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors
        self._shards: dict[str, list[str]] = {}
        for label in tensors:
            self._shards.setdefault(label.rpartition("@")[0], []).append(label)

    def persistent_load(self, reference: Any) -> object:
        name, kind, *_ = reference
        if not isinstance(kind, str):
            return self._stitch(name, shape=kind[1], dtype=kind[2])
        tensor = self._tensors[name]
        # NumPy has no bfloat16.
        return tensor.numpy() if kind == "numpy" and tensor.dtype != torch.bfloat16 else tensor

    def _stitch(self, name: str, shape: Any, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(shape, dtype=dtype)
        missing = whole.numel()
        for label in self._shards.get(name, ()):
            shard, offsets = self._tensors.pop(label), label.rpartition("@")[2]
            corner = [int(each) for each in offsets.split(",") if each]
            box = (slice(at, at + size) for at, size in zip(corner, shard.shape, strict=True))
            whole[tuple(box)] = shard
            missing -= shard.numel()
        if missing:
            raise ValueError(f"the shards of {name} do not make up the whole")
        return whole


def export(order: Export) -> None:
    snapshots, source = Snapshots(order.source), without_secrets(order.source)
    with Watchdog(_say).watching(f"{source} to be read", _REPORT_INTERVAL) as progress:
        folder, manifest, value = _read_newest_good(snapshots, order, progress)
    if isinstance(value, dict):
        getattr(value, "__dict__", value).pop(EXTRAS, None)
        if STRUCTURE in value:
            value = _leaves_of(value)
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    elif isinstance(value, Tensor):
        value = {order.attribute: value}
    if isinstance(value, Mapping) and not order.keeps_prefixes:
        value = _unwrapped(value)
    _write(value, Path(order.output))
    step = "" if manifest.step is None else f", at step {manifest.step},"
    print(f"wrote {order.attribute!r} of {snapshots.url_of(folder)}{step} to {order.output}")
    if manifest.table_shards:
        _say(
            "the rows of parameter-server tables are in no state_dict, so that file lacks them; "
            "they are in the snapshot's tables-*.safetensors, as NAME.ids and NAME.rows"
        )


def _read_newest_good(
    snapshots: Snapshots, order: Export, progress: Progress
) -> tuple[str, Manifest, object]:
    root, other_steps = snapshots.storage.root.rstrip("/"), []
    is_snapshot = MANIFEST in snapshots.storage.names(root)
    for folder in [root] if is_snapshot else [each for _, each in snapshots.listing()]:
        try:
            manifest = snapshots.manifest(folder)
            if order.step in (None, manifest.step):
                return folder, manifest, _read(snapshots, folder, manifest, order, progress)
            other_steps += [] if manifest.step is None else [str(manifest.step)]
        except (SnapshotError, FileNotFoundError) as error:
            _say(f"skipping the snapshot {snapshots.url_of(folder)}: {error}")
    wanted = "" if order.step is None else f" of step {order.step}"
    others = f"; it has steps {', '.join(other_steps)}" if other_steps else ""
    raise ValueError(f"it has no good snapshot{wanted}{others}")


def _read(
    snapshots: Snapshots, folder: str, manifest: Manifest, order: Export, progress: Progress
) -> object:
    files, attribute = snapshots.files_in(folder, manifest, range(manifest.parts)), order.attribute
    progress.done, progress.total = 0, sum(each.size for each in files.values())
    with snapshots.storage.checked(folder, OBJECTS, files[OBJECTS], progress) as read:
        data = read(files.pop(OBJECTS).size)
    objects = msgspec.msgpack.decode(data, type=dict[str, bytes])
    objects.pop(RANKS, None)
    choices = f"choose one of {', '.join(sorted(objects))} with --attribute"
    if attribute not in objects:
        raise ValueError(f"the state has no {attribute!r}; {choices}")
    tensors: dict[str, Tensor] = {}
    for name, file in files.items():
        with snapshots.storage.checked(folder, name, file, progress) as read:
            found = _tensors_of(attribute, read, name, file.size)
        # Ranks may hold the same shard, or an empty one with another's offsets.
        tensors |= {key: each for key, each in found.items() if each.numel() or key not in tensors}
    try:
        value = _Unpickler(objects[attribute], tensors).load()
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"{attribute!r} holds an object whose class must be on PYTHONPATH: {error}"
        ) from None
    if value is None:
        raise ValueError(f"the state's {attribute!r} is None; {choices}")
    return value


def _tensors_of(
    attribute: str, read: Callable[[int], bytes], file: str, size: int
) -> dict[str, Tensor]:
    """Reads a whole safetensors file, for its checksum."""
    length = min(int.from_bytes(read(_LENGTH_BYTES), "little"), size)
    try:
        layout = Layout.parse(read(length))
        if _LENGTH_BYTES + length + layout.data_bytes != size:
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SnapshotError(f"{file} is corrupt: its header is unreadable") from None
    tensors = {}
    for name, entry in sorted(layout.entries.items(), key=lambda item: item[1].start):
        is_wanted = name.startswith(attribute) and name[len(attribute) :][:1] in ".#@"
        count = entry.end - entry.start
        data = torch.empty(count * is_wanted, dtype=torch.uint8)
        for offset in range(0, count, PIECE_BYTES):
            piece = read(min(PIECE_BYTES, count - offset))
            if is_wanted:
                data.numpy().data[offset : offset + len(piece)] = piece
        if is_wanted:
            try:
                tensors[name] = data.view(DTYPES[entry.code]).view(entry.shape)
            except (RuntimeError, TypeError, KeyError):
                raise SnapshotError(f"{file} is corrupt: {name} does not fit its shape") from None
    return tensors


def _leaves_of(tree: dict[str, Any]) -> dict[str, Any]:
    """A pytree's arrays as tensors of their own dtypes. Some are stored as signed integers."""
    *_, recipes = tree.pop(STRUCTURE)
    return {
        path: torch.as_tensor(leaf).view(getattr(torch, recipe[0])) if recipe else leaf
        for (path, leaf), recipe in zip(tree.items(), recipes, strict=True)
    }


def _unwrapped(state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    if not all(isinstance(key, str) for key in state):
        return state
    # Modules' versions, by which some of them read their keys.
    versions = getattr(state, "_metadata", {})
    paths = {
        key: [part for part in key.split(".") if key and part != _COMPILED]
        for key in (*state, *versions)
    }
    # Only at the top, since models have submodules of this name too.
    if all(paths[key][1:] for key in state) and all(
        path[0] == _PARALLEL for path in paths.values() if path
    ):
        paths = {key: path[1:] for key, path in paths.items()}
    plain = OrderedDict((".".join(paths[key]), value) for key, value in state.items())
    vars(plain)["_metadata"] = {".".join(paths[key]): value for key, value in versions.items()}
    return plain


def _write(value: Any, output: Path) -> None:
    draft = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        if output.suffix == ".safetensors":
            safetensors.torch.save_file(_untied(value), draft, metadata={"format": "pt"})
        else:
            with draft.open("wb") as file:
                torch.save(value, file)
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)


def _untied(state: Any) -> dict[str, Tensor]:
    """safetensors has no way to say that two names share a tensor."""
    items = state.items() if isinstance(state, Mapping) else [("it", None)]
    if odd := [key for key, value in items if not isinstance(value, Tensor)]:
        raise ValueError(f"{odd[0]} is not a tensor, so -o must name a .pt file")
    seen, untied = set(), {}
    for key, tensor in state.items():
        untied[key] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return untied


def _say(text: str) -> None:
    print("shoal:", text, file=sys.stderr, flush=True)


def main() -> int:
    order = msgspec.json.decode(sys.argv[1], type=Export)
    try:
        export(order)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:  # Storage libraries raise whatever they like.
        _say(f"cannot export {without_secrets(order.source)}: {reason_for(error)}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
