"""What is measured, and how a time becomes a bandwidth."""

from dataclasses import dataclass

_TRAINING = ("train", "ddp", "fsdp", "gossip", "straggler", "straggler-allreduce")
USUAL = ("allreduce", "nonblocking", "broadcast", "allgather", "barrier", "train")
_IN_SHARES = ("allgather", "reducescatter", "alltoall")
# Allreduce in 16 bits, and a copy and an add with no communication, to set beside Shoal's.
_YARDSTICKS = ("bfloat16", "float16", "copy-add")
OPERATIONS = (*USUAL, *_IN_SHARES[1:], "neighbor", "window", *_TRAINING[1:], *_YARDSTICKS)
_WITHOUT_SIZE = ("barrier", *_TRAINING)
# The operations that a peer has no form of.
LACKING = {"mpi": _TRAINING + _YARDSTICKS} | dict.fromkeys(
    ("gloo", "nccl"), ("window", *_YARDSTICKS)
)

_ELEMENT_BYTES = 4
_NONBLOCKING_BYTES = 4096


@dataclass(frozen=True)
class Case:
    operation: str
    bytes: int = 0
    count: int = 1

    def bus_factor(self, ranks: int) -> float:
        """The bytes that an ideal algorithm sends per rank and tensor byte, as in nccl-tests."""
        if self.operation in ("broadcast", "neighbor", "window"):
            return 1.0
        return (1 if self.operation in _IN_SHARES else 2) * (ranks - 1) / ranks


def plan_cases(
    operations: list[str], sizes: list[int], counts: list[int], ranks: int
) -> list[Case]:
    cases = []
    for operation in operations:
        if operation == "nonblocking":
            cases += [Case(operation, _NONBLOCKING_BYTES, count) for count in counts]
        elif operation in _WITHOUT_SIZE:
            cases.append(Case(operation))
        else:
            # An allgather's size is that of its result, to which each rank adds whole elements.
            unit = _ELEMENT_BYTES * (ranks if operation in _IN_SHARES else 1)
            cases += [Case(operation, max(unit, size - size % unit)) for size in sizes]
    return list(dict.fromkeys(cases))
