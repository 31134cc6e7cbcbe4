"""`shoal.run`, which starts a job from Python."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | os.PathLike[str] | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Iterable[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """Calls `func(*args, **kwargs)` on each rank of a new job, and returns the results by rank.

    The function calls `init()` itself. The other arguments are `horovod.run`'s, and mean what the
    flags of `launch` do. Bad ones raise ValueError, and a job that fails raises RuntimeError with
    the first failure's traceback. An elastic job returns its first `min_num_proc` ranks' results.
    """
    import cloudpickle

    from shoal.launcher.jobs import run_folder
    from shoal.runtime.base.programs import LAUNCH

    interfaces = network_interfaces or network_interface
    ranks, least = num_proc if np is None else np, min_num_proc or min_np
    options = {
        "num-proc": ranks,
        "min-np": least,
        "max-np": max_num_proc or max_np,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interface": interfaces
        if isinstance(interfaces, str | None)
        else ",".join(interfaces),
    }
    switches = {
        "disable-cache": disable_cache,
        "verbose": verbose,
        "gloo": use_gloo,
        "mpi": use_mpi,
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    flags += [f"--{name}" for name, value in switches.items() if value]
    flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []

    with tempfile.TemporaryDirectory(prefix="shoal-run-") as name:
        folder = Path(name)
        with (folder / run_folder.FUNCTION).open("wb") as file:
            # The path comes first, so that the workers can import what the function refers to.
            pickle.dump([os.path.abspath(entry) for entry in sys.path], file)
            cloudpickle.dump((func, args, kwargs or {}), file)
        worker = [executable or sys.executable, "-P", "-m", "shoal._run_worker", name]
        status = _launch([*LAUNCH, f"--run-folder={name}", *flags, *worker])
        if status != 0:
            failure = folder / run_folder.FAILURE
            reason = failure.read_text(errors="replace") if failure.exists() else "see its output"
            if (folder / run_folder.REFUSAL).exists():
                raise ValueError((folder / run_folder.REFUSAL).read_text(errors="replace"))
            raise RuntimeError(f"the job failed with status {status}: {reason}")
        results = []
        for rank in range(least or ranks):
            if not (path := run_folder.result_file(folder, rank)).exists():
                raise RuntimeError(f"rank {rank} exited before its function returned")
            results.append(pickle.loads(path.read_bytes()))
        return results


def _launch(command: list[str]) -> int:
    """In a subprocess, so that the caller keeps its signal handlers and may have an event loop."""
    with subprocess.Popen(command) as launcher:
        try:
            return launcher.wait()
        except BaseException:
            launcher.terminate()
            launcher.wait()
            raise
