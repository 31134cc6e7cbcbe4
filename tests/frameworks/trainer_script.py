"""Fine-tunes tiny models with Hugging Face's Trainer: `trainer_script.py FOLDER KIND...`.

PLAN names what happens at which step. It looks at Shoal only to wait for a resize or a stop.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import transformers
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

PLAN = json.loads(os.environ.get("PLAN", "{}"))
VOCABULARY = 40


class Faults(TrainerCallback):
    """Its count of steps is wrong on a worker that does not get the callbacks' state."""

    def __init__(self, folder):
        self.folder, self.steps = folder, 0
        self.record = None

    def at(self, event, args, state):
        action = PLAN.get(f"{event} {state.global_step}", "")
        marker = self.folder / f"{event} {state.global_step}"
        if not action or marker.exists():
            return
        if action == "resize":
            print(f"waiting for a resize at {marker.name}")
            while not sys.modules["shoal._collectives.session"].is_asked_to_regroup():
                time.sleep(0.01)
        elif action == "stop":
            marker.touch()
            print(f"asking to be stopped at {marker.name}")
            while not sys.modules["shoal._collectives.session"].is_urged():
                time.sleep(0.01)
        elif action == f"kill {args.process_index}":
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_begin(self, args, state, control, **_):
        self.steps = state.global_step * ("checkpoint" in PLAN)
        if state.is_world_process_zero:
            self.record = (self.folder / "steps").open("a", buffering=1)

    def on_substep_end(self, args, state, control, **_):
        self.at("substep", args, state)

    def on_optimizer_step(self, args, state, control, **_):
        self.at("update", args, state)

    def on_prediction_step(self, args, state, control, **_):
        self.at("evaluation", args, state)

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        assert self.steps == state.global_step
        if state.is_world_process_zero:
            print(state.global_step, args.world_size, os.getpid(), file=self.record)
            assert all(map(is_whole, self.folder.glob("checkpoint-*")))
        if PLAN.get(f"step {state.global_step}") == "resize" or state.is_world_process_zero:
            self.at("step", args, state)


def is_whole(checkpoint):
    return all((checkpoint / name).exists() for name in ("optimizer.pt", "trainer_state.json"))


def dying_in_saves(base):
    class DyingInSaves(base):
        def _save_optimizer_and_scheduler(self, output_dir):
            self.faults.at("save", self.args, self.state)
            super()._save_optimizer_and_scheduler(output_dir)

    return DyingInSaves


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 20, (count,), generator=generator).tolist()
    starts = torch.randint(2, VOCABULARY, (count,), generator=generator).tolist()
    return [
        {"input_ids": [2 + (start + 3 * place) % (VOCABULARY - 2) for place in range(length)]}
        for start, length in zip(starts, lengths, strict=True)
    ]


def padded(rows):
    rows = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def with_next_tokens(rows):
    batch = padded(rows)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)}


def with_classes(rows):
    batch = padded(rows)
    return batch | {"labels": batch["input_ids"][:, 0] % 2}


def build(kind, folder):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, pad_token_id=0, eos_token_id=1, **sizes
    )
    # Neither 53 nor 11 fills the last batch, and an epoch's last step has fewer micro-batches.
    data = {"train_dataset": texts(53, 1), "eval_dataset": texts(11, 2)}
    common = {
        "output_dir": str(folder),
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 5,
        "learning_rate": 1e-2,
        "warmup_steps": 0.2,
        "max_grad_norm": 0.5,
        "logging_steps": 3,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_steps": 8,
    }
    return KINDS[kind](config, data, common | PLAN.get("options", {}))


def tokens(config, data, common):
    """The loss is a mean over all ranks' tokens."""
    best = {"load_best_model_at_end": True, "save_total_limit": 2}
    counts = {"include_num_input_tokens_seen": "non_padding", "eval_on_start": True}
    args = TrainingArguments(**common, **best, **counts)
    model, stopper = transformers.LlamaForCausalLM(config), EarlyStoppingCallback(100)
    return dying_in_saves(Trainer)(model, args, with_next_tokens, **data, callbacks=[stopper])


def classes(config, data, common):
    """The loss is a mean of means, and the script reckons with the number of ranks."""
    ranks = int(os.environ["WORLD_SIZE"])
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    data_options = {"train_sampling_strategy": "group_by_length", "dataloader_num_workers": 1}
    common |= by_epoch | data_options | {"gradient_accumulation_steps": 6 // ranks}
    args = TrainingArguments(**common | {"use_cpu": "PLAN" not in os.environ})
    model = transformers.LlamaForSequenceClassification(config)
    model.accepts_loss_kwargs = False
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / ranks))
    options = data | {"optimizers": (optimizer, schedule)}
    return dying_in_saves(Trainer)(model, args, with_classes, **options)


def lora(config, data, common):
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.models.WordLevel({str(each): each for each in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    model = transformers.LlamaForCausalLM(config)
    if (Path(common["output_dir"]) / "steps").exists():  # As if a newcomer had drawn it unseeded.
        model.lm_head.weight.data.mul_(2)
    return dying_in_saves(trl.SFTTrainer)(
        model,
        trl.SFTConfig(**common, bf16=False),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(
            r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        ),
        **{name: datasets.Dataset.from_list(rows) for name, rows in data.items()},
    )


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


KINDS = {"tokens": tokens, "classes": classes, "lora": lora}
for kind in sys.argv[2:]:
    folder = Path(sys.argv[1], kind)
    trainer = build(kind, folder)
    trainer.faults = Faults(folder)
    trainer.add_callback(trainer.faults)
    first = weights(trainer.model)
    before = trainer.evaluate()
    if "PLAN" not in os.environ or "options" in PLAN:  # Or each rank would train alone.
        del trainer.model._is_accelerate_prepared
    result = trainer.train(resume_from_checkpoint=PLAN.get("checkpoint"))
    trainer.faults.at("end", trainer.args, trainer.state)
    after = trainer.evaluate()
    if trainer.is_world_process_zero():
        kept = {"first": first, "last": weights(trainer.model), "metrics": result.metrics}
        kept |= {"history": trainer.state.log_history, "before": before, "after": after}
        torch.save(kept | {"best": trainer.state.best_model_checkpoint}, folder / "result")
