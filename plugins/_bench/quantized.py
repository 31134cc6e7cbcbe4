"""Times an allreduce of 64 MiB in float32, 8 bits and 4 bits, for `scripts/bench-regions`."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

import shoal.torch as hvd
from shoal._collectives.codecs import Codec
from shoal.torch._quantized import start_allreduce

_ROUNDS = 9


def main() -> None:
    hvd.init()
    source = torch.randn(16 << 20, generator=torch.manual_seed(0))
    tensor = source.clone()

    def quantized(bits: int) -> None:
        start_allreduce(tensor, Codec(bits), 1 / hvd.size(), f"{bits} bits")()

    ways: dict[str, Callable[[], object]] = {"float32": functools.partial(hvd.allreduce_, tensor)}
    ways |= {f"{bits} bits": functools.partial(quantized, bits) for bits in (8, 4)}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(_ROUNDS):
        for name, reduce in ways.items():
            tensor.copy_(source)
            hvd.barrier()
            started = time.perf_counter()
            reduce()
            seconds = torch.tensor(time.perf_counter() - started)
            times[name].append(hvd.allreduce(seconds, op=hvd.Max).item())
            if (tensor - source).norm() > 0.2 * source.norm():
                raise SystemExit(f"the result in {name} is wrong")
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, each in medians.items() if hvd.rank() == 0 else ():
        print(
            f"{name}: {1000 * each:.0f} ms, {medians['float32'] / each:.2f} times float32's speed"
        )


if __name__ == "__main__":
    main()
