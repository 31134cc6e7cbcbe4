"""Writes a model and its tables to one safetensors file, without ever holding a table whole."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from shoal._tables import servers
from shoal.runtime.storage.table_files import Entries, entries_of, rows_at_once, safetensors_start
from shoal.torch.elastic._arrays import CODES
from shoal.torch.ps._embedding import Embedding


def export(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Each embedding gives `NAME.ids` and `NAME.weight`, and the rest is the model's state dict.

    One rank calls it, while the others do not train. An existing file is replaced only at the end.
    """
    tables = servers.current()
    embeddings = {
        prefix or module.name: (module._spec, tables.all_ids(module._spec))
        for prefix, module in model.named_modules()
        if isinstance(module, Embedding)
    }
    own = {
        id(t) for m in model.modules() if isinstance(m, Embedding) for t in (m.anchor, m.updates)
    }
    state = model.state_dict(keep_vars=True)
    dense = {
        n: each for n, each in state.items() if isinstance(each, Tensor) and id(each) not in own
    }
    entries: Entries = {}
    for name, (spec, ids) in embeddings.items():
        entries |= entries_of(name, spec, len(ids), "weight")
    entries |= {name: (CODES[t.dtype], list(t.shape), t.nbytes) for name, t in dense.items()}
    partial = Path(f"{os.fspath(path)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(safetensors_start(entries, {"format": "pt"}))
            for spec, ids in embeddings.values():
                file.write(ids.data)
                for start in range(0, len(ids), step := rows_at_once(spec)):
                    batch = tables.sort(spec, ids[start : start + step])
                    file.write(tables.read(spec, batch)[batch.places].data)
            for tensor in dense.values():
                file.write(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
