"""Trains a small language model on bytes, on nodes that only slow links join.

    launch -np 4 --min-np 1 -H 127.0.0.1:2,127.0.0.2:2 python examples/language_model.py

Each node is a DiLoCo replica. --method compares that with an allreduce at every step, and with
gossip. Without --text it learns from the language reference that comes with Python.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import shoal.torch as hvd
from shoal.torch import elastic

CONTEXT, BYTES, BATCH, HELD_OUT = 64, 256, 32, 256


class LanguageModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(BYTES, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))
        for embedding in (self.bytes, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, passages: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        passages = passages.to(self.places.weight.device, torch.long)
        hidden = self.bytes(passages[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, hidden.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits = self.head(hidden).flatten(0, 1)
        return nn.functional.cross_entropy(logits, passages[:, 1:].flatten())


def load_passages(path: Path | None) -> tuple[Tensor, Tensor]:
    """Those to train on start at every byte. The held-out ones come from the text's last part."""
    # Some topics repeat others' paragraphs.
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for t in topics.values() for p in t.split("\n\n")
    )
    raw = path.read_bytes() if path else "\n".join(paragraphs).encode()
    if len(raw) < 2 * HELD_OUT * CONTEXT:
        raise SystemExit(f"the text has {len(raw)} bytes, and needs {2 * HELD_OUT * CONTEXT}")
    text, end = torch.frombuffer(bytearray(raw), dtype=torch.uint8), HELD_OUT * CONTEXT + 1
    return text[:-end].unfold(0, CONTEXT + 1, 1), text[-end:].unfold(0, CONTEXT + 1, CONTEXT)


def distribute(optimizer: torch.optim.Optimizer, model: nn.Module, method: str) -> Any:
    if method == "diloco":
        return hvd.DiLoCoOptimizer(optimizer, model, sync_every=50)
    if method == "gossip":
        return hvd.DistributedAdaptWithCombineOptimizer(optimizer, model)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--method", choices=["diloco", "allreduce", "gossip"], default="diloco")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report-every", type=int, default=100, metavar="STEPS")
    parser.add_argument(
        "--step-seconds", type=float, default=0, help="make passes last so long, as larger ones do"
    )
    parser.add_argument("--output", type=Path, help="where to save the weights")
    return parser.parse_args()


class Clock:
    """Adds up this process's time in forward and backward passes."""

    seconds = 0.0

    @contextlib.contextmanager
    def computing(self, at_least: float = 0) -> Iterator[None]:
        started = time.monotonic()
        yield
        time.sleep(max(0, started + at_least - time.monotonic()))
        self.seconds += time.monotonic() - started


def take_step(state: elastic.TorchState, step: Any, clock: Clock, seconds: float) -> None:
    state.optimizer.zero_grad()
    for (passages,), weight in step:
        with clock.computing(seconds * len(passages) * hvd.size() / BATCH):
            (state.model(passages) * weight).backward()
    state.optimizer.step()
    state.schedule.step()
    state.step += 1


def report(state: elastic.TorchState, held_out: Tensor, clock: Clock) -> None:
    if hvd.rank() == 0:
        shared_weights = getattr(state.optimizer, "shared_weights", contextlib.nullcontext)
        with shared_weights(), torch.no_grad(), clock.computing():
            loss = state.model(held_out)
        seconds = time.time() - state.began
        busy = f"{clock.seconds / seconds:.1%} of {seconds:.1f} s computing"
        print(f"step {state.step}: held-out loss {loss:.4f}, {busy}")


def main() -> None:
    options, clock = parse_options(), Clock()
    hvd.init()
    if torch.cuda.is_available():
        torch.cuda.set_device(hvd.local_rank())
    torch.manual_seed(options.seed)
    model = LanguageModel(options.width).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = distribute(torch.optim.AdamW(model.parameters(), 3e-3), model, options.method)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 1 - step / options.steps)
    )
    training, held_out = load_passages(options.text)
    sampler = elastic.GlobalBatchSampler(training, BATCH, seed=options.seed)
    loader = DataLoader(TensorDataset(training), batch_sampler=sampler)

    @elastic.run
    def train(state: elastic.TorchState) -> None:
        state.began = state.began or time.time()
        while state.step < options.steps:
            for step in sampler.steps(loader, optimizer):
                take_step(state, step, clock, options.step_seconds)
                if state.step == options.steps:
                    break
                if state.step % options.report_every == 0:
                    report(state, held_out, clock)
                state.step_done()
        if options.method == "diloco":
            optimizer.merge_replicas()
        report(state, held_out, clock)

    train(elastic.TorchState(model, optimizer, schedule=schedule, sampler=sampler, step=0, began=0))
    if options.output and hvd.rank() == 0:
        torch.save(model.state_dict(), options.output)


if __name__ == "__main__":
    main()
