"""A job on Hugging Face's Trainer that knows nothing of Shoal, for `shoal bench frameworks`."""

import argparse
import os
import signal
import time
from pathlib import Path
from typing import Any

import torch
import transformers

_VOCABULARY, _CONTEXT = 512, 32


class _Recorder(transformers.TrainerCallback):
    def __init__(self, folder: Path, kills: list[str]) -> None:
        self._folder, self._kills = folder, kills
        self._steps = (folder / f"steps-{os.getpid()}").open("a", buffering=1)

    def on_substep_end(self, args: Any, state: Any, *_: object, **__: object) -> None:
        moment = f"{state.global_step + 1}:{args.process_index}"
        if moment in self._kills and not (marker := self._folder / f"killed-{moment}").exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_step_end(self, args: Any, state: Any, *_: object, **__: object) -> None:
        print(state.global_step, time.monotonic(), args.process_index, file=self._steps)


def _texts(count: int) -> list[dict[str, torch.Tensor]]:
    """Their numbers of labels differ."""
    places = torch.arange(_CONTEXT)
    ids = (torch.randint(_VOCABULARY, (count, 1)) + 3 * places) % _VOCABULARY
    labels = ids.masked_fill(places > torch.randint(2, _CONTEXT, (count, 1)), -100)
    return [{"input_ids": each, "labels": own} for each, own in zip(ids, labels, strict=True)]


def _save(trainer: Any, path: Path) -> None:
    if trainer.is_world_process_zero():
        torch.save(torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach(), path)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--kill-at", default="", metavar="STEP:RANK,...")
    options = parser.parse_args()
    arguments = transformers.TrainingArguments(
        str(options.folder),
        max_steps=options.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        warmup_steps=0.1,
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.accelerator.is_available(),
    )
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    trainer = transformers.Trainer(
        transformers.LlamaForCausalLM(config),
        arguments,
        train_dataset=_texts(1001),
        callbacks=[_Recorder(options.folder, options.kill_at.split(","))],
    )
    _save(trainer, options.folder / "start.pt")
    trainer.train()
    _save(trainer, options.folder / "end.pt")


if __name__ == "__main__":
    main()
