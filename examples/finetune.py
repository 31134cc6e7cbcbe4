"""Fine-tunes a language model from Hugging Face, and goes on when workers are killed.

    launch -np 4 --min-np 1 python examples/finetune.py --output tuned
    launch -np 4 --min-np 1 python examples/finetune.py --sharded --text book.txt

It needs `pip install transformers`. Without --text it learns from the language reference that
comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import shoal.torch as hvd
from shoal.torch import elastic

HELD_OUT = 4
MAX_NORM = 1.0


def load_passages(options: argparse.Namespace) -> Tensor:
    text = options.text.read_text() if options.text else " ".join("".join(topics.values()).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) <= (HELD_OUT + 1) * options.context:
        raise SystemExit(
            f"the text has only {len(tokens)} tokens; give more, or a smaller --context"
        )
    passages = tokens.unfold(0, options.context, options.context)
    return passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]


def loss_on(model: torch.nn.Module, passages: Tensor, in_bfloat16: bool) -> Tensor:
    passages = passages.to(next(model.parameters()).device)
    with torch.autocast(passages.device.type, torch.bfloat16, enabled=in_bfloat16):
        loss: Tensor = model(passages, labels=passages).loss
    return loss


def clip_and_step(state: elastic.TorchState, is_sharded: bool) -> None:
    if is_sharded:
        state.optimizer.clip_grad_norm_(MAX_NORM)
    else:
        state.optimizer.synchronize()
        torch.nn.utils.clip_grad_norm_(state.model.parameters(), MAX_NORM)
    with state.optimizer.skip_synchronize():
        state.optimizer.step()


@elastic.run
def train(state: elastic.TorchState, data: TensorDataset, options: argparse.Namespace) -> None:
    loader = DataLoader(data, batch_sampler=state.sampler)
    state.model.train()
    while state.schedule.last_epoch < options.steps:
        for step in state.sampler.steps(loader, state.optimizer):
            state.optimizer.zero_grad()
            for (passages,), weight in step:
                (loss_on(state.model, passages, options.bfloat16) * weight).backward()
            clip_and_step(state, options.sharded)
            state.schedule.step()
            if hvd.rank() == 0:
                print(f"step {state.schedule.last_epoch} on {hvd.size()} rank(s)")
            state.step_done()  # A resize calls train() anew from here.
            if state.schedule.last_epoch == options.steps:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a file to learn from")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=16, help="over all ranks together")
    parser.add_argument("--micro-batch", type=int, default=2, help="the most for one pass")
    parser.add_argument("--context", type=int, default=64, help="tokens in a passage")
    parser.add_argument("--lr", type=float, default=1e-4, help="the peak learning rate")
    parser.add_argument("--sharded", action="store_true", help="divide the optimizer's state")
    parser.add_argument(
        "--bfloat16",
        action=argparse.BooleanOptionalAction,
        # With only AVX2, torch multiplies bfloat16 matrices some 80 times slower than float32.
        default=torch.cuda.is_available() or torch.backends.cpu.get_cpu_capability() == "AVX512",
        help="use autocast (default: on a GPU, or a CPU with AVX-512)",
    )
    options = parser.parse_args()

    hvd.init()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    device = f"cuda:{hvd.local_rank()}" if torch.cuda.is_available() else "cpu"
    if torch.cuda.is_available():
        torch.cuda.set_device(device)  # Or each rank would also take memory on GPU 0.
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    torch.nn.Module.to(model, device)
    passages = load_passages(options)
    data = TensorDataset(passages[HELD_OUT:])

    @torch.no_grad()
    def report(when: str) -> None:
        if hvd.rank() == 0:
            loss = loss_on(model.train(False), passages[:HELD_OUT], options.bfloat16)
            print(f"held-out loss {when}: {loss:.3f}")

    distribute = hvd.ShardedOptimizer if options.sharded else hvd.DistributedOptimizer
    optimizer = distribute(
        torch.optim.AdamW(model.parameters(), options.lr), model.named_parameters()
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    sampler = elastic.GlobalBatchSampler(data, options.batch_size, options.micro_batch)
    report("before")
    train(elastic.TorchState(model, optimizer, sampler=sampler, schedule=schedule), data, options)
    report("after")
    if options.output and hvd.rank() == 0:
        model.save_pretrained(options.output)


if __name__ == "__main__":
    main()
