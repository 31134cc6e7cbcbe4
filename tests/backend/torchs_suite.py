"""Runs the CPU tests of torch's distributed_test.py one after another, as every rank of one job.

    launch -np 3 python -m backend.torchs_suite BACKEND FOLDER [PATTERN]

Each rank writes the outcomes to FOLDER/RANK.json. Any backend gets the tests that Gloo gets.
"""

import faulthandler
import importlib
import json
import os
import re
import sys
import traceback
import types
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


class LikeGloo(str):
    """Takes Gloo's branch where a test has one for each backend."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


def load(backend, folder):
    """Its decorators choose the tests at import, and its bodies read the backend's name later."""
    os.environ.update(BACKEND="gloo", TEMP_DIR=str(folder), INIT_METHOD=f"file://{folder}/again")
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    suite.BACKEND = os.environ["BACKEND"] = LikeGloo(backend)
    suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    (folder / "test_dir").mkdir(exist_ok=True)
    return suite


def run_one(suite, case, name):
    try:
        getattr(case, name)()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as request:
        is_skip = request.code in [each.exit_code for each in suite.TEST_SKIPS.values()]
        return "skipped" if is_skip else traceback.format_exc()
    except Exception:
        return traceback.format_exc()
    return "passed"


def main(backend, folder, pattern=""):
    folder, rank, size = Path(folder), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    suite = load(backend, folder)
    store = dist.FileStore(str(folder / "store"), size)
    meetings = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=120))

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def _barrier(self, *arguments, **options):
            """In place of one that polls files ten times a second."""
            meetings.barrier().wait()

    names = [each for each in dir(Case) if each.startswith("test_") and re.search(pattern, each)]
    outcomes = {}
    for name in names:
        if getattr(getattr(Case, name), "__unittest_skip__", False):
            outcomes[name] = "skipped"
            continue
        faulthandler.dump_traceback_later(150, exit=True)
        case = Case(name)
        case.rank, case.file_name = rank, str(folder / name)
        # Without this, the method would wait for processes of its own.
        setattr(case, name, types.MethodType(getattr(Case, name), case))
        timeout = timedelta(seconds=60)
        own_store = dist.PrefixStore(name, store)
        dist.init_process_group(
            backend, store=own_store, rank=rank, world_size=size, timeout=timeout
        )
        torch.manual_seed(0)
        outcomes[name] = run_one(suite, case, name)
        meetings.barrier().wait()
        if dist.is_initialized():
            dist.destroy_process_group()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    faulthandler.cancel_dump_traceback_later()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
