"""Recognises torchrun, mpirun and srun by the variables that they set."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shoal.runtime.base.slurm import expand_hosts, is_task_of_srun


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    # Whether the launcher runs the store. If not, rank 0 does.
    is_running: bool = False


@dataclass(frozen=True)
class ForeignJob:
    rank: int
    size: int
    # Tells nodes apart that the launcher put on one machine.
    node: str = ""
    is_mpi: bool = False
    # Where the ranks can meet without MPI: an address, or a torch store.
    store: StoreAddress | Any = None


_offered: list[ForeignJob] = []


@contextlib.contextmanager
def offering(job: ForeignJob) -> Iterator[None]:
    """For ranks that a script has spawned itself, of which no variable tells."""
    _offered.append(job)
    try:
        yield
    finally:
        _offered.pop()


def detect(environment: Mapping[str, str]) -> ForeignJob | None:
    job = _read(environment)
    for offered in _offered:
        if not job or (job.rank, job.size) != (offered.rank, offered.size):
            return offered
    return job


def _read(environment: Mapping[str, str]) -> ForeignJob | None:
    """Slurm comes last, since launchers that run inside a Slurm job inherit its variables."""
    get = environment.get
    if all(map(get, ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))):
        is_running = get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store = StoreAddress(
            environment["MASTER_ADDR"], int(environment["MASTER_PORT"]), is_running
        )
        rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
        return ForeignJob(rank, size, get("GROUP_RANK", ""), store=store)
    if get("OMPI_COMM_WORLD_SIZE"):
        rank, size = (int(environment[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
        is_local = get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size)
        store = StoreAddress("127.0.0.1", _port(environment, get("PMIX_NAMESPACE", "")))
        return ForeignJob(rank, size, is_mpi=True, store=store if is_local else None)
    if get("MPI_LOCALNRANKS") and get("PMI_SIZE"):
        return ForeignJob(int(environment["PMI_RANK"]), int(environment["PMI_SIZE"]), is_mpi=True)
    if is_task_of_srun(environment):
        hosts = expand_hosts(environment["SLURM_STEP_NODELIST"])
        port = _port(environment, f"{get('SLURM_JOB_ID')}.{get('SLURM_STEP_ID')}")
        store = StoreAddress(hosts[0] if len(hosts) > 1 else "127.0.0.1", port)
        rank, size = int(environment["SLURM_PROCID"]), int(environment["SLURM_STEP_NUM_TASKS"])
        return ForeignJob(rank, size, get("SLURM_NODEID", ""), store=store)
    return None


def _port(environment: Mapping[str, str], job: str) -> int:
    """One that all ranks can derive, below the range that the kernel hands out."""
    return int(environment.get("SHOAL_RENDEZVOUS_PORT") or 20000 + zlib.crc32(job.encode()) % 9000)
