"""Pretrains a small language model on a stream of text, and goes on when workers are killed.

    launch -np 4 --min-np 1 python examples/pretrain.py --output best.pt
    launch -np 4 --min-np 1 --state-dir run python examples/pretrain.py books/*.txt

It predicts bytes, so it needs no tokenizer. Each file is a shard, which is read in order and never
as a whole. Without files, it learns from the source of Python's own library.
"""

import argparse
import math
import os
import sysconfig
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Tensor, nn

import shoal.torch as hvd
from shoal.torch import elastic

# One file in so many is held out, and this many passages of each are evaluated.
HOLD_OUT_EVERY, PASSAGES_PER_FILE = 20, 8
MAX_NORM = 1.0


class LanguageModel(nn.Module):
    """It has no dropout, so its weights do not depend on how a batch is divided."""

    def __init__(self, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, passages: Tensor) -> Tensor:
        """The mean loss of predicting each byte from those before it."""
        passages = passages.to(self.tokens.weight.device)
        inputs, targets = passages[:, :-1], passages[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1], inputs.device)
        hidden = self.tokens(inputs) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


def read_passages(path: Path, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while len(passage := file.read(length)) == length:
            yield passage


def to_tensor(passage: bytes) -> Tensor:
    return torch.tensor(list(passage))


def rate_factor(step: int, steps: int) -> float:
    """A warm-up, and then a cosine."""
    return min(1, 20 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


@torch.no_grad()
def evaluate(state: elastic.TorchState, held_out: Tensor, options: argparse.Namespace) -> None:
    state.model.eval()
    parts = held_out.tensor_split(math.ceil(len(held_out) / options.micro_batch))
    loss = sum(state.model(part).item() * len(part) for part in parts) / len(held_out)
    state.model.train()
    print(f"step {state.schedule.last_epoch} on {hvd.size()} rank(s): held-out loss {loss:.4f}")
    if options.output and loss < state.best_loss:
        # A kill must not leave half a file.
        unfinished = options.output.with_name(options.output.name + ".new")
        torch.save({"model": state.model.state_dict(), "loss": loss}, unfinished)
        unfinished.replace(options.output)
    state.best_loss = min(state.best_loss, loss)


def evaluate_if_due(
    state: elastic.TorchState, held_out: Tensor, options: argparse.Namespace
) -> None:
    step = state.schedule.last_epoch
    if step == options.steps or step % options.evaluate_every == 0:
        if hvd.rank() == 0:
            with elastic.expect_delay():  # The others wait, which is no hang.
                evaluate(state, held_out, options)
        # Any rank may be the next rank 0.
        state.best_loss = hvd.broadcast_object(state.best_loss)


@elastic.run
def train(state: elastic.TorchState, held_out: Tensor, options: argparse.Namespace) -> None:
    print(f"rank {hvd.rank()} (pid {os.getpid()}) starts at step {state.schedule.last_epoch}")
    loader = state.stream.loader(to_tensor, num_workers=options.loader_workers)
    evaluate_if_due(state, held_out, options)  # A fault or a resize may have come before it.
    while state.schedule.last_epoch < options.steps:
        for step in state.stream.steps(loader, state.optimizer):
            state.optimizer.zero_grad()
            for passages, weight in step:
                (state.model(passages) * weight).backward()
            state.optimizer.synchronize()
            nn.utils.clip_grad_norm_(state.model.parameters(), MAX_NORM)
            with state.optimizer.skip_synchronize():
                state.optimizer.step()
            state.schedule.step()
            state.step_done()
            evaluate_if_due(state, held_out, options)
            if state.schedule.last_epoch == options.steps:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description="Pretrain a small language model on bytes.")
    parser.add_argument("files", nargs="*", type=Path, help="two or more files of text")
    parser.add_argument("--output", type=Path, help="a file for the best model")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--evaluate-every", type=int, default=50, help="in steps")
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks together")
    parser.add_argument("--micro-batch", type=int, default=16, help="the most for one pass")
    parser.add_argument("--context", type=int, default=64, help="bytes in a passage")
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=5e-3, help="the peak learning rate")
    parser.add_argument("--loader-workers", type=int, default=0)
    options = parser.parse_args()

    files = sorted(options.files or Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if missing := [str(path) for path in files if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    read = partial(read_passages, length=options.context + 1)
    kept_back = (islice(read(path), PASSAGES_PER_FILE) for path in files[::HOLD_OUT_EVERY])
    held_out = [to_tensor(passage) for passage in chain.from_iterable(kept_back)]
    del files[::HOLD_OUT_EVERY]
    if not (files and held_out):
        parser.error("give two or more files, each longer than --context; the first is held out")

    hvd.init()
    torch.manual_seed(0)
    model = LanguageModel(options.context, options.width, options.layers)
    if torch.cuda.is_available():
        torch.cuda.set_device(hvd.local_rank())
        model.cuda()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(model.parameters(), options.lr), model.named_parameters()
    )
    state = elastic.TorchState(
        model,
        optimizer,
        stream=elastic.GlobalBatchStream(files, options.batch_size, options.micro_batch, read=read),
        schedule=torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: rate_factor(step, options.steps)
        ),
        best_loss=math.inf,
    )
    train(state, torch.stack(held_out), options)
    if hvd.rank() == 0:
        print(f"best held-out loss: {state.best_loss:.4f}")


if __name__ == "__main__":
    main()
