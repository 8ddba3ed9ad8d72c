"""Fine-tune distilgpt2 on Python's own manual under Trainer, once stock and once with `tk.patch`.

Both runs smooth their labels, log their accuracy and evaluate. Each has a process to itself, so that its peak memory is
its own. The first use downloads the model (350 MB).
"""

import argparse
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

import tkernels as tk

MODEL = "distilbert/distilgpt2"


class AccuracyTrainer(Trainer):
    """Adds the share of right predictions since the last log to each log."""

    right: Any = 0
    counted: Any = 0

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        labels = inputs["labels"][:, 1:]
        loss, output = super().compute_loss(model, inputs, True, *args, **kwargs)
        # The second is for the stock run.
        guesses = output.token_stats.argmax[:, 1:] if output.logits is None else output.logits[:, :-1].argmax(-1)
        self.right += (guesses == labels).sum()
        self.counted += (labels != -100).sum()
        return (loss, output) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.counted:
            logs["accuracy"] = float(self.right / self.counted)
            self.right = self.counted = 0
        super().log(logs, *args, **kwargs)


def finetune(patched: bool, steps: int, batch: int, length: int, dtype: str = "float32") -> dict[str, float]:
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids
    sequences = torch.tensor(tokens[: (steps + 1) * batch * length]).view(-1, length)
    rows: Any = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    heads_gave_logits: list[bool] = []
    model.lm_head.register_forward_hook(lambda _, args, output: heads_gave_logits.append(torch.is_tensor(output)))

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            per_device_eval_batch_size=batch,
            label_smoothing_factor=0.1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = AccuracyTrainer(model, arguments, train_dataset=rows[batch:], eval_dataset=rows[:batch])
        trainer.remove_callback(PrinterCallback)
        if patched:
            tk.patch(trainer, stats=["argmax"])
        trainer.train()
        trainer.evaluate()

    figures: dict[str, float] = {}
    for log in trainer.state.log_history:
        if "loss" in log:
            figures |= {f"step {log['step']} loss": log["loss"], f"step {log['step']} accuracy": log["accuracy"]}
        if "eval_loss" in log:
            figures |= {"evaluation loss": log["eval_loss"], "evaluation accuracy": log["accuracy"]}
    return figures | {"calls that built logits": sum(heads_gave_logits), "peak MiB": peak_bytes() // 2**20}


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8, help="sequences a step")
    parser.add_argument("--length", type=int, default=256, help="tokens a sequence")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    options = vars(parser.parse_args())

    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        stock = pool.submit(finetune, patched=False, **options).result()
        patched = pool.submit(finetune, patched=True, **options).result()

    print(f"{'':24} {'stock':>10} {'patched':>10}")
    for name in stock:
        print(f"{name:24} {stock[name]:10.7g} {patched[name]:10.7g}")
    print(
        "The peak is what the GPU allocated." if torch.cuda.is_available() else "The peak is the process's, on a CPU."
    )


if __name__ == "__main__":
    main()
