"""Fine-tunes a language model with Hugging Face's Trainer. Nothing in it knows of Shoal.

    launch -np 4 --min-np 1 python examples/trainer_finetune.py --output tuned

It needs `pip install transformers accelerate`. Without --text it learns from the language reference
that comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

HELD_OUT = 8


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model with Trainer.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a file to learn from")
    parser.add_argument("--output", default="tuned", help="a folder for the model and checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=2, help="for each rank and pass")
    parser.add_argument("--accumulation", type=int, default=2, help="passes in a step")
    parser.add_argument("--context", type=int, default=64, help="tokens in a passage")
    options = parser.parse_args()

    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulation,
        learning_rate=1e-4,
        warmup_steps=0.1,
        logging_steps=0.1,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=0.5,
        save_steps=50,
        save_total_limit=1,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.cuda.is_available(),
    )
    text = options.text.read_text() if options.text else " ".join("".join(topics.values()).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, verbose=False)["input_ids"]
    starts = range(0, len(tokens) - options.context + 1, options.context)
    pieces = [tokens[start : start + options.context] for start in starts]
    passages = [{"input_ids": each, "labels": each} for each in pieces]
    if len(passages) <= HELD_OUT:
        parser.error(f"the text has only {len(tokens)} tokens; give more, or a smaller --context")

    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.model),
        arguments,
        transformers.default_data_collator,
        train_dataset=passages[HELD_OUT:],
        eval_dataset=passages[:HELD_OUT],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
