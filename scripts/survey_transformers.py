"""Patch every causal model type of the installed transformers, and compare a training step with the stock model's.

Each model is built from its default configuration with the sizes cut down. The table goes to
docs/transformers-models.md, or to the path given with --out. The exit status is 1 if any model differs.
"""

import argparse
import copy
import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tkernels.integrations.transformers import Fusion, patch

TABLE = Path(__file__).parents[1] / "docs" / "transformers-models.md"
VOCABULARY = 320
MOST_PARAMETERS = 40_000_000
LOSS_TOLERANCE = 1e-6
GRADIENT_TOLERANCE = 1e-5

# The names that configurations give to each size.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    64: "hidden_size d_model n_embd dim emb_dim embedding_dim embedding_size embed_dim word_embed_proj_dim lru_width"
    " attention_hidden_size input_embedding_size output_embedding_size",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim dff"
    " n_inner d_inner dim_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size"
    " intermediate_size_mlp dense_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim global_head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank index_head_dim"
    " linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state"
    " ssm_state_size state_size mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts"
    " zero_expert_num",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
HEAD_SIZES = ("head_dim", "num_key_value_heads")

Verdict = Literal["fused", "refused", "differs", "does not run"]


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str
    loss_error: float = 0.0
    gradient_error: float = 0.0


class Step(NamedTuple):
    loss: Tensor
    gradients: dict[str, Tensor]
    has_logits: bool


def shrunk(config: PreTrainedConfig, depth: int | None, derive: tuple[str, ...]) -> dict[str, Any]:
    """Arguments that make `config` small. The fields in `derive` are left for the configuration to work out."""
    fields = vars(config)
    layers = next((fields[name] for name in DEPTHS if isinstance(fields.get(name), int)), None)
    changes: dict[str, Any] = {"is_decoder": True} if "is_decoder" in fields else {}
    for name, value in fields.items():
        if name in derive:
            continue
        if isinstance(value, PreTrainedConfig):
            changes[name] = type(value)(**shrunk(value, depth, derive))
        elif name in SIZE_OF and (
            isinstance(value, int) or (value is None and (name in HEAD_SIZES or "expert" in name))
        ):
            changes[name] = SIZE_OF[name] if value != 0 else 0
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1 - len(changes)
        elif depth and name in DEPTHS and isinstance(value, int):
            changes[name] = min(value, depth)
        elif depth and isinstance(value, list) and len(value) == layers:
            changes[name] = value[:depth]
    return changes


def tiny_models(model_type: str) -> Iterator[nn.Module | Exception]:
    """One model for each way of shrinking, or the reason why there is none. Hybrids may need all their layers."""
    for depth, derive in ((2, ()), (2, ("head_dim",)), (None, ()), (None, ("head_dim",))):
        try:
            config_class = CONFIG_MAPPING[model_type]
            config = config_class(**shrunk(config_class(), depth, derive))
            with torch.device("meta"):
                size = build(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise MemoryError(f"{size} parameters are left")
            torch.manual_seed(0)
            yield build(config).train()
        except Exception as error:
            yield error


def build(config: PreTrainedConfig) -> Any:
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))  # type: ignore[no-untyped-call]


def training_step(model: nn.Module) -> Step:
    # The seed also gives both models the same dropout.
    torch.manual_seed(1)
    tokens = torch.randint(3, VOCABULARY // 2, (2, 12))
    labels = tokens.clone()
    labels[0, :3] = -100
    output = model(input_ids=tokens, labels=labels, use_cache=False)
    output.loss.backward()
    gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return Step(output.loss.detach(), gradients, output.logits is not None)


def try_model_type(model_type: str) -> Outcome:
    failures = []
    for stock in tiny_models(model_type):
        try:
            if isinstance(stock, Exception):
                raise stock
            patched = copy.deepcopy(stock)
            expected = training_step(stock)
            if not all(value.isfinite().all() for value in (expected.loss, *expected.gradients.values())):
                raise FloatingPointError("the stock step is not finite")
        except Exception as error:
            failures.append(f"{type(error).__name__}: {error}")
        else:
            return compare(patched, expected)
    return Outcome("does not run", " | ".join(dict.fromkeys(failure[:150] for failure in failures)))


def compare(model: nn.Module, expected: Step) -> Outcome:
    try:
        fusion = patch(model)
    except ValueError as error:
        return Outcome("refused", str(error).partition(": ")[2])
    try:
        actual = training_step(model)
    except Exception as error:
        return Outcome("differs", f"the patched step raises {type(error).__name__}: {error}")
    if actual.has_logits or actual.gradients.keys() != expected.gradients.keys():
        return Outcome("differs", "it has logits, or gradients for other parameters")
    loss_error = relative_error([actual.loss], [expected.loss])
    gradient_error = relative_error(list(actual.gradients.values()), list(expected.gradients.values()))
    if loss_error <= LOSS_TOLERANCE and gradient_error <= GRADIENT_TOLERANCE:
        return Outcome("fused", describe(fusion), loss_error, gradient_error)
    return Outcome("differs", f"loss by {loss_error:.1e}, gradient by {gradient_error:.1e}")


def relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    got, wanted = (torch.cat([tensor.flatten() for tensor in side]).double() for side in (actual, expected))
    return float((got - wanted).norm() / wanted.norm())


def describe(fusion: Fusion) -> str:
    parts = {"scale": fusion.scale != 1, "softcap": fusion.softcap is not None, "bias": fusion.bias}
    return ", ".join(name for name, present in parts.items() if present) or "plain"


def page(outcomes: dict[str, Outcome]) -> str:
    groups: dict[tuple[Verdict, str], list[str]] = defaultdict(list)
    for model_type, (verdict, detail, *_) in outcomes.items():
        groups[verdict, "" if verdict == "does not run" else detail].append(f"`{model_type}`")
    order = ["differs", "fused", "refused", "does not run"]
    rows = [
        (verdict, detail, len(names), ", ".join(names))
        for (verdict, detail), names in sorted(groups.items(), key=lambda item: (order.index(item[0][0]), item[0][1]))
    ]
    differ, fused, refused, _ = (sum(each.verdict == verdict for each in outcomes.values()) for verdict in order)
    run = differ + fused + refused
    # Padding would make every line as long as the longest list.
    table = "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)
    return f"""# Model types under the patch

Written by `python scripts/survey_transformers.py`, with transformers {transformers.__version__} and torch \
{torch.__version__.partition("+")[0]}, in float32 on the CPU.

Of {len(outcomes)} causal model types, {run} take a training step unpatched when their default configuration is cut \
down to a tiny size.
Of those, **{fused} are fused ({fused / max(run, 1):.0%}), {refused} are refused and {differ} differ**. The others are \
untested, and may well fuse at their real size.

A model counts as fused if it returns no logits, its loss is within {LOSS_TOLERANCE:.0e} of the stock model's, and its \
whole gradient within {GRADIENT_TOLERANCE:.0e}, by relative norm.
The largest errors are {max(each.loss_error for each in outcomes.values()):.1e} and \
{max(each.gradient_error for each in outcomes.values()):.1e}.

| Verdict | What is fused, or why not | Count | Model types |
|---|---|---|---|
{table}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="try only these, and write no table unless --out is given")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(logging.CRITICAL)
    warnings.simplefilter("ignore")

    outcomes = {}
    for model_type in arguments.model_types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        outcome = outcomes[model_type] = try_model_type(model_type)
        print(f"{model_type:28} {outcome.verdict:13} {' '.join(outcome.detail.split())}", flush=True)
    if out := arguments.out or (None if arguments.model_types else TABLE):
        out.write_text(page(outcomes), encoding="utf-8")
    sys.exit(any(outcome.verdict == "differs" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
