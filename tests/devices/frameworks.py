"""Runs a script of `shoal bench frameworks`, which picks its device itself."""

import json
import os
import runpy
import sys

import torch

from devices import workers
from shoal._collectives import session


def compare_with(reference):
    start, end, own = (
        torch.load(path, "cpu")
        for path in (f"{reference}/start.pt", f"{reference}/end.pt", "end.pt")
    )
    # Rounding differs between the devices. A step that is lost or done twice gives ten times this.
    share = (own - end).norm() / (end - start).norm()
    assert share < 0.01, share


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    if reference := options.get("reference"):
        workers.start()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.argv[1:] = ["--folder=.", "--steps=8", *(["--kill-at=4:1"] if reference else [])]
    runpy.run_module(f"shoal._bench.{options['script']}", run_name="__main__")
    if reference:
        assert session.ledger(), "it has not used NCCL"
        if session.rank() == 0:
            compare_with(reference)
        workers.report("verified")
