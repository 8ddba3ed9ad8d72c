"""Take real batches through the compiled kernels, and compare each result with torch in float64.

The batches are GPT-2's hidden states and logits, in bfloat16 and in float16, and the first steps of the SVM example.
Each call is made on three batches, as in training, where a third call replays the launches of the second. With a GPU
the kernels run on it. Without one, their PTX runs in the emulator, with each approximate instruction at its worst.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pydoc_data.topics import topics
from typing import NamedTuple
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import tkernels as tk
from examples import train_svm
from tests.emulator.adapter import as_the_gpu
from tests.support import errors_and_limits
from tkernels.catalog import OPS
from tkernels.catalog.spec import Arguments, dtype_name
from tkernels.launcher import execute
from tkernels.templates.linear_head.plan import GRAD_IN_FORWARD, RECOMPUTE, WHOLE_ROWS
from tkernels.templates.linear_head.template import planning

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Not 1, which would hide a gradient that ignores it.
GRAD_OUTPUT = 0.75
STEPS = 3


class Batch(NamedTuple):
    hidden: Tensor
    head: Tensor
    logits: Tensor
    target: Tensor

    def to(self, dtype: torch.dtype) -> "Batch":
        return Batch(self.hidden.to(dtype), self.head.to(dtype), self.logits.to(dtype), self.target)


class Check(NamedTuple):
    """`steps` has the arguments of each call. One that `replays` fails unless all of its last call is replayed.

    A linear head fails unless it takes its `schedule`.
    """

    title: str
    op: str
    steps: Sequence[Arguments]
    fused: bool = False
    replays: bool = False
    schedule: str = ""


def from_logits(batch: Batch) -> Arguments:
    return {"input": batch.logits, "target": batch.target}


def from_head(batch: Batch) -> Arguments:
    return {"input": batch.hidden, "linear_weight": batch.head, "target": batch.target}


def in_tiles(batch: Batch) -> Arguments:
    return from_head(batch) | {"memory_budget": batch.logits.nbytes // 2}


def with_common_classes(batch: Batch) -> Arguments:
    """The emulator takes long over the heavier formulas. A tokenizer's first classes are its most frequent ones."""
    classes = len(batch.head) if DEVICE == "cuda" else 4096
    target = batch.target.masked_fill(batch.target >= classes, -100)
    return in_tiles(Batch(batch.hidden, batch.head[:classes], batch.logits[:, :classes], target))


def with_entropy(batch: Batch) -> Arguments:
    return with_common_classes(batch) | {"stats": ("entropy",)}


def from_a_colder_teacher(batch: Batch) -> Arguments:
    student = with_common_classes(batch)
    return student | {"teacher_input": batch.hidden * 1.125, "teacher_linear_weight": student["linear_weight"]}


def with_room_for_whole_rows(batch: Batch) -> Arguments:
    return from_a_colder_teacher(batch) | {"memory_budget": 2**32}


def language_model_checks(batches: Sequence[Batch]) -> Iterator[Check]:
    def steps(arguments: Callable[[Batch], Arguments], dtype: torch.dtype, count: int = STEPS) -> list[Arguments]:
        return [arguments(batch.to(dtype)) for batch in batches[:count]]

    for dtype in (torch.bfloat16, torch.float16):
        yield Check("cross_entropy", "cross_entropy", steps(from_logits, dtype), replays=True)
        yield Check("fused.cross_entropy", "cross_entropy", steps(from_logits, dtype), fused=True, replays=True)
        yield Check("linear_cross_entropy", "linear_cross_entropy", steps(in_tiles, dtype, 1), schedule=GRAD_IN_FORWARD)
    yield Check("linear_token_stats", "linear_token_stats", steps(with_entropy, torch.bfloat16, 1), schedule=RECOMPUTE)
    for arguments, schedule in ((from_a_colder_teacher, RECOMPUTE), (with_room_for_whole_rows, WHOLE_ROWS)):
        yield Check(
            "linear_distill_loss", "linear_distill_loss", steps(arguments, torch.bfloat16, 1), schedule=schedule
        )
    # Logits near -100 are rounded to halves in bfloat16, for torch too. In float32 the limit is far tighter.
    yield Check(
        "linear_cross_entropy",
        "linear_cross_entropy",
        steps(with_common_classes, torch.float32, 1),
        schedule=GRAD_IN_FORWARD,
    )


@torch.no_grad()
def language_model_batches(name: str, tokens: int) -> list[Batch]:
    model = AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
    text = "\n".join(topics[topic] for topic in sorted(topics))
    ids = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids[: STEPS * (tokens + 1)]
    texts = torch.tensor(ids, device=DEVICE).view(STEPS, tokens + 1)
    output = model(texts[:, :-1], output_hidden_states=True)
    head = model.get_output_embeddings().weight.clone()
    # As in fine-tuning, where the prompt has no loss.
    texts[:, : 1 + tokens // 8] = -100
    parts = zip(output.hidden_states[-1], output.logits, texts[:, 1:], strict=True)
    return [Batch(hidden.clone(), head, logits.clone(), target.clone()) for hidden, logits, target in parts]


def svm_check() -> Check:
    """The scores along the first step from zero, where some samples are past the margin and some are not."""
    features, labels = (torch.tensor(array, device=DEVICE) for array in train_svm.load_table())
    scores = train_svm.LEARNING_RATE * features @ (features.T @ (2.0 * labels.double() - 1))
    steps = [{"input": scores * (1 + step) / STEPS, "target": labels, "reduction": "sum"} for step in range(STEPS)]
    return Check("hinge_loss", "hinge_loss", steps, replays=True)


def compiled_kernels(dtype: torch.dtype) -> AbstractContextManager[None]:
    """The emulator takes float16 as compiled for a T4, whose users have no other 16-bit type."""
    if DEVICE == "cuda":
        return tk.configure(backend="triton", check=False)
    return as_the_gpu("mixed", "sm_75" if dtype == torch.float16 else "sm_90")


def call(check: Check, arguments: Arguments, grad_output: Tensor) -> tuple[tuple[Tensor, ...], int]:
    """The results, and how many launches were planned. A replay plans none."""
    op = OPS[check.op]
    with mock.patch.object(execute, "execute", wraps=execute.execute) as planned:
        if check.fused and op.fused:
            return op.fused(**arguments, grad_output=grad_output), planned.call_count
        return op.step(op.function, arguments, grad_output), planned.call_count


def judge(check: Check) -> Iterator[list[object]]:
    """A row for each result of the last step, and of the first too if the last is all replay."""
    op = OPS[check.op]
    primary = check.steps[0][op.primary]
    is_per_token = "per token" in op.traits
    grad_output = torch.full(check.steps[0]["target"].shape * is_per_token, GRAD_OUTPUT, device=DEVICE)
    with compiled_kernels(primary.dtype), planning() as plans:
        calls = [call(check, arguments, grad_output) for arguments in check.steps]
    launches = calls[0][1]
    for step in [0] * check.replays + [len(calls) - 1]:
        results, planned = calls[step]
        took_its_path = launches > 0 and not (step and check.replays and planned)
        took_its_path &= all(plan.schedule == check.schedule for _, plan in plans)
        heading = [
            f"{check.title} {check.schedule}",
            dtype_name(primary.dtype),
            list(primary.shape),
            1 + step,
            launches,
            launches - planned,
        ]
        names = [f"loss {float(results[0].mean()):.5f}", *(f"gradient of {name}" for name in op.differentiable)]
        errors = errors_and_limits(op, check.steps[step], grad_output, results, True)
        for name, (error, limit) in zip(names, errors, strict=True):
            yield [*heading, name, error, limit, "ok" if took_its_path and error <= limit else "FAILED"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument(
        "--tokens", type=int, default=1024 if DEVICE == "cuda" else 16, choices=range(8, 1025), metavar="8..1024"
    )
    options = parser.parse_args()
    batches = language_model_batches(options.model, options.tokens)
    rows = [row for checks in (language_model_checks(batches), [svm_check()]) for x in checks for row in judge(x)]
    print(f"Ran on {torch.cuda.get_device_name()}." if DEVICE == "cuda" else "Ran in the emulator: there is no GPU.")
    headers = ["call", "type", "input", "step", "launches", "replayed", "result", "relative error", "limit", ""]
    print(tabulate(rows, headers, floatfmt=".1e"))
    return any(row[-1] != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
