"""Patch every language model class of the installed transformers, and compare a training step with the stock model's.

Each model is built from its default configuration with the sizes cut down. The page goes to
docs/transformers-models.md, or to the path given with --out. The exit status is 1 if any model differs.
"""

import argparse
import copy
import logging
import sys
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

from tkernels.integrations.transformers import Fusion, patch

TABLE = Path(__file__).parents[1] / "docs" / "transformers-models.md"
VOCABULARY = 320
MAX_PARAMETERS = 40_000_000
LOSS_TOLERANCE = 1e-6
GRADIENT_TOLERANCE = 1e-5

# The names that configurations give to each size.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    64: "hidden_size d_model n_embd dim emb_dim embedding_dim embedding_size embed_dim word_embed_proj_dim lru_width"
    " attention_hidden_size input_embedding_size output_embedding_size",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim dff"
    " n_inner d_inner dim_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size"
    " d_ff intermediate_size_mlp dense_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim global_head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank index_head_dim"
    " linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state"
    " d_kv ssm_state_size state_size mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts"
    " zero_expert_num",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
UNSET_SIZES = ("head_dim", "num_key_value_heads", "vocab_size")
# An error with one of these words asks for an image or a sound, which no other size of the model would do without.
OTHER_INPUTS = ("pixel_values", "input_features", "flattened_patches", "required positional argument")


class Family(NamedTuple):
    name: str
    auto_class: str
    class_names: Mapping[str, str]


CAUSAL = Family("causal", "AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
FAMILIES = (
    CAUSAL,
    Family("seq2seq", "AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    Family("masked", "AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    Family("image-text", "AutoModelForImageTextToText", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
)

Verdict = Literal["differs", "fused", "refused", "does not run"]
VERDICTS = get_args(Verdict)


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
    changes: dict[str, Any] = {}
    for name, value in fields.items():
        if name in derive:
            continue
        if isinstance(value, PreTrainedConfig):
            changes[name] = type(value)(**shrunk(value, depth, derive))
        elif name in SIZE_OF and (
            isinstance(value, int) or (value is None and (name in UNSET_SIZES or "expert" in name))
        ):
            changes[name] = SIZE_OF[name] if value != 0 else 0
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1 - len(changes)
        elif depth and name in DEPTHS and isinstance(value, int):
            changes[name] = min(value, depth)
        elif depth and isinstance(value, list) and len(value) == layers:
            changes[name] = value[:depth]
    return changes


def tiny_models(family: Family, model_type: str) -> Iterator[nn.Module | Exception]:
    """One model for each way of shrinking, or the reason why there is none. Hybrids may need all their layers."""
    for depth, derive in ((2, ()), (2, ("head_dim",)), (None, ()), (None, ("head_dim",))):
        try:
            config_class = CONFIG_MAPPING[model_type]
            config = config_class(**shrunk(config_class(), depth, derive))
            fill_in(config, family)
            with torch.device("meta"):
                size = build(family, config).num_parameters()
            if size > MAX_PARAMETERS:
                raise MemoryError(f"{size} parameters are left")
            torch.manual_seed(0)
            yield with_random_biases(with_short_rotary_sections(build(family, config).train()))
        except Exception as error:
            yield error


def fill_in(config: PreTrainedConfig, family: Family) -> None:
    """Set what a checkpoint's configuration would."""
    if family is CAUSAL and hasattr(config, "is_decoder"):
        config.is_decoder = True
    for name in () if family is CAUSAL else ("decoder_start_token_id", "pad_token_id", "mask_token_id"):
        if getattr(config, name, None) is None:
            setattr(config, name, 0)


def with_short_rotary_sections(model: nn.Module) -> nn.Module:
    """Models for images split their rotary frequencies into sections, by default of a full-sized head."""
    for module in model.modules():
        sections, frequencies = getattr(module, "mrope_section", None), getattr(module, "inv_freq", None)
        if sections and frequencies is not None and sum(sections) != len(frequencies):
            vars(module)["mrope_section"] = [len(part) for part in frequencies.tensor_split(len(sections))]
    return model


def build(family: Family, config: PreTrainedConfig) -> Any:
    return getattr(transformers, family.auto_class).from_config(copy.deepcopy(config))


def with_random_biases(model: nn.Module) -> nn.Module:
    """The biases of the logits start at 0, where leaving one out would not show."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("bias") and tensor.numel() == VOCABULARY:
            nn.init.normal_(tensor)
    return model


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


def try_model_type(family: Family, model_type: str) -> Outcome:
    failures = []
    for stock in tiny_models(family, model_type):
        try:
            if isinstance(stock, Exception):
                raise stock
            patched = copy.deepcopy(stock)
            expected = training_step(stock)
            if not all(value.isfinite().all() for value in (expected.loss, *expected.gradients.values())):
                raise FloatingPointError("the stock step is not finite")
        except Exception as error:
            failures.append(f"{type(error).__name__}: {error}")
            if any(word in str(error) for word in OTHER_INPUTS):
                break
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
    if fusion is None or actual.has_logits or actual.gradients.keys() != expected.gradients.keys():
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


def table(header: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> str:
    # Padding would make every line as long as the longest list.
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def totals(family: Family, outcomes: dict[str, Outcome]) -> tuple[object, ...]:
    differ, fused, refused, _ = (sum(each.verdict == verdict for each in outcomes.values()) for verdict in VERDICTS)
    run = differ + fused + refused
    return family.name, len(outcomes), run, f"{fused} ({fused / max(run, 1):.0%})", refused, differ


def section(family: Family, outcomes: dict[str, Outcome]) -> str:
    groups: dict[tuple[Verdict, str], list[str]] = defaultdict(list)
    for model_type, (verdict, detail, *_) in outcomes.items():
        groups[verdict, "" if verdict == "does not run" else detail].append(f"`{model_type}`")
    parts = [f"## {family.name.capitalize()}: `{family.auto_class}`"]
    for verdict, detail in sorted(groups, key=lambda key: (VERDICTS.index(key[0]), key[1])):
        title = "Untested" if verdict == "does not run" else f"{verdict.capitalize()}: {detail}"
        parts.append(f"**{title}.**\n{textwrap.fill(', '.join(groups[verdict, detail]), 120, break_on_hyphens=False)}")
    return "\n\n".join(parts)


def page(results: list[tuple[Family, dict[str, Outcome]]]) -> str:
    every = [outcome for _, outcomes in results for outcome in outcomes.values()]
    header = ("Family", "Model types", "Tested", "Fused", "Refused", "Differ")
    sections = "\n\n".join(section(*result) for result in results)
    return f"""# Can my model be patched?

Call [`tk.patch(model)`](transformers.md). It reads no weights, so a model on the meta device will do. If it cannot fuse
the loss, it raises and [says why](transformers.md#tkernels-cannot-fuse-this-models-loss).

Or search this page for your `config.model_type`. Each type was cut down to a tiny size and trained for a step, stock
and patched, with transformers {transformers.__version__} and torch {torch.__version__.partition("+")[0]}, in float32 \
on a CPU.
The largest relative errors were {max(each.loss_error for each in every):.1e} in a loss and \
{max(each.gradient_error for each in every):.1e} in a gradient.

{table(header, [totals(*result) for result in results])}

An untested type could not take that step even unpatched, on text alone. It may well be fused at its real size, or with
an image. A type can be in several families. `python scripts/survey_transformers.py` writes this page.

{sections}
"""


def survey(model_types: list[str]) -> list[tuple[Family, dict[str, Outcome]]]:
    tried: dict[tuple[str, str], Outcome] = {}
    results = []
    for family in FAMILIES:
        outcomes = {}
        for model_type, class_name in sorted(family.class_names.items()):
            if model_types and model_type not in model_types:
                continue
            if (model_type, class_name) not in tried:
                tried[model_type, class_name] = try_model_type(family, model_type)
            outcome = outcomes[model_type] = tried[model_type, class_name]
            print(f"{family.name:10} {model_type:28} {outcome.verdict:13}", *outcome.detail.split(), flush=True)
        if outcomes:
            results.append((family, outcomes))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="try only these, and write no table unless --out is given")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.model_types).difference(*(family.class_names for family in FAMILIES)):
        parser.error(f"no language model has the type {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity(logging.CRITICAL)
    warnings.simplefilter("ignore")

    results = survey(arguments.model_types)
    if out := arguments.out or (None if arguments.model_types else TABLE):
        out.write_text(page(results), encoding="utf-8")
    sys.exit(any(outcome.verdict == "differs" for _, outcomes in results for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
