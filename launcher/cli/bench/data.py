"""`shoal bench data`: pauses with large datasets and streams, and steps with a slow rank."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from itertools import chain

from shoal.launcher.cli.bench import runner

_UNEVEN = {
    "equal": "with equal shares",
    "plain": "balanced",
    "workers": "with a loader worker",
    "loading": "if the loader worker is what is slow",
    "stream": "on a stream",
    "ddp": "under DDP",
}
# Noise is large beside the cost of balancing, so each comparison lasts this many times `--seconds`.
_STRETCH = 80

Figures = dict[str, float]


def main(arguments: argparse.Namespace) -> int:
    results = {}
    for name, figures, text in chain(_pauses(arguments), _slow_rank(), _equal_ranks(arguments)):
        results[name] = figures
        if not arguments.json:
            print(f"{name}: {text}")
    if arguments.json:
        print(json.dumps(results, indent=2))
    return 0


def _pauses(arguments: argparse.Namespace) -> Iterator[tuple[str, Figures, str]]:
    with tempfile.TemporaryDirectory() as folder:
        places = {f"{count:,} samples": ("sampler", str(count)) for count in (10**4, 10**10)}
        for count in (100, 10**6):
            _run(1, "skip", count, f"{folder}/{count}")
            places[f"a stream's batch {count:,}"] = "stream", f"{folder}/{count}"
        for name, place in places.items():
            each = _run(3, "pause", *place, max(1, arguments.kills), flags=("--min-np=1",))
            yield (
                f"pause with {name}",
                each,
                f"{1000 * each['kill']:.0f} ms at a kill, {1000 * each['join']:.0f} ms at a join; "
                f"{each['memory'] / 1e6:.0f} MB a rank",
            )


def _slow_rank() -> Iterator[tuple[str, Figures, str]]:
    for kind, name in _UNEVEN.items():
        each = _run(3, "uneven", kind)
        yield (
            f"one of 3 ranks 4 times slower, {name}",
            each,
            f"{1000 * each['step']:.1f} ms, {each['step'] / each['ideal']:.2f} times the ideal; "
            f"{each['changes']} change(s), the last at step {each['last_change']}",
        )


def _equal_ranks(arguments: argparse.Namespace) -> Iterator[tuple[str, Figures, str]]:
    for ranks, width in [(2, 0), (2, 384), (3, 384)]:
        each = _run(ranks, "even", width, arguments.seconds * (_STRETCH if width else 4))
        yield (
            f"{ranks} equal ranks, {'training' if width else 'the sampler alone'}",
            each,
            f"balancing adds {1e6 * each['added']:.1f} ± {1e6 * each['error']:.1f} µs "
            f"to {1e6 * each['step']:,.1f} µs; "
            f"{each['unequal']} of {each['steps']:,} steps had unequal shares",
        )


def _run(ranks: int, *words: object, flags: tuple[str, ...] = ()) -> Figures:
    setup = runner.Setup(ranks, None, "cpu", 0, ("--preload=torch", *flags))
    output = runner.run("shoal", setup, ["shoal._bench.data", *map(str, words)])
    figures: Figures = json.loads(output.rpartition("figures:")[2])
    return figures
