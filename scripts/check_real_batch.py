"""Take real batches through the compiled kernels, and compare each result with torch in float64.

The batches are GPT-2's hidden states and logits in bfloat16, and the first step of the SVM example. With a GPU the
kernels run on it. Without one, their sm_90 PTX runs in the emulator, with each approximate instruction at its worst.
"""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import tkernels as tk
from examples import train_svm
from tests.emulator.adapter import emulating
from tests.support import errors_and_limits
from tkernels.launcher.execute import executing_with
from tkernels.launcher.kernel import Launch
from tkernels.ops.catalog import OPS
from tkernels.ops.spec import Arguments, Op

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Not 1, which would hide a gradient that ignores it.
UPSTREAM = 0.75


class Check(NamedTuple):
    title: str
    op: Op
    arguments: Arguments
    fused: bool = False


@torch.no_grad()
def language_model_checks(name: str, tokens: int) -> Iterator[Check]:
    model = AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
    text = "\n".join(topics[topic] for topic in sorted(topics))
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids[: tokens + 1], device=DEVICE)
    output = model(ids[None, :-1], output_hidden_states=True)
    hidden, logits = output.hidden_states[-1][0].bfloat16(), output.logits[0].bfloat16()
    head, target = model.get_output_embeddings().weight.bfloat16(), ids[1:]
    # As in fine-tuning, where the prompt has no loss.
    target[: tokens // 8] = -100

    plain, linear = {"input": logits, "target": target}, {"input": hidden, "linear_weight": head, "target": target}
    yield Check("cross_entropy", OPS["cross_entropy"], plain)
    yield Check("fused.cross_entropy", OPS["cross_entropy"], plain, fused=True)
    yield Check("linear_cross_entropy", OPS["linear_cross_entropy"], linear)
    # Logits near -100 are rounded to halves in bfloat16, for torch too. In float32 the limit is far tighter.
    wide = {"input": hidden.float(), "linear_weight": head.float(), "memory_budget": logits.nbytes}
    yield Check("the same, float32, chunked", OPS["linear_cross_entropy"], linear | wide)


def svm_check() -> Check:
    """The scores after one step from zero, where some samples are past the margin and some are not."""
    features, labels = (torch.tensor(array, device=DEVICE) for array in train_svm.load_table())
    weights = train_svm.LEARNING_RATE * features.T @ (2.0 * labels.double() - 1)
    return Check("hinge_loss", OPS["hinge_loss"], {"input": features @ weights, "target": labels, "reduction": "sum"})


def run_compiled(step: Callable[[], tuple[Tensor, ...]]) -> tuple[tuple[Tensor, ...], int]:
    """The results, and how many kernels were launched."""
    launches: list[Launch] = []

    def count(launch: Launch) -> None:
        launches.append(launch)
        execute(launch)

    with (
        tk.configure(backend="triton", check=False),
        contextlib.nullcontext() if DEVICE == "cuda" else emulating("mixed"),
        executing_with(count) as execute,
    ):
        return step(), len(launches)


def judge(check: Check) -> Iterator[list[object]]:
    title, op, arguments, fused = check
    upstream = torch.tensor(UPSTREAM, device=DEVICE)
    if fused and op.fused:
        results, launches = run_compiled(functools.partial(op.fused, **arguments, grad_output=upstream))
    else:
        results, launches = run_compiled(functools.partial(op.step, op.function, arguments, upstream))
    names = [f"loss {float(results[0]):.5f}", *(f"gradient of {name}" for name in op.differentiable)]
    for name, (error, limit) in zip(names, errors_and_limits(op, arguments, upstream, results, True), strict=True):
        shape = list(arguments[op.lead].shape)
        yield [title, shape, launches, name, error, limit, "ok" if launches and error <= limit else "FAILED"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument(
        "--tokens", type=int, default=1024 if DEVICE == "cuda" else 32, choices=range(8, 1025), metavar="8..1024"
    )
    options = parser.parse_args()
    checks = [*language_model_checks(options.model, options.tokens), svm_check()]
    rows = [row for check in checks for row in judge(check)]
    print(f"Ran on {torch.cuda.get_device_name()}." if DEVICE == "cuda" else "Ran in the emulator: there is no GPU.")
    print(tabulate(rows, ["call", "input", "launches", "result", "relative error", "limit", ""], floatfmt=".1e"))
    return any(row[-1] != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
