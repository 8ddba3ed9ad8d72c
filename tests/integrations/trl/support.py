"""Tiny trainers. TRL is imported only when a test runs, since every worker collects these files."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

import tkernels as tk
from tests.integrations.transformers.support import VOCABULARY, assert_same_tensors, tiny, transformers

GENERATING = {"max_completion_length": 4, "temperature": 0.7}
REWARDED = {**GENERATING, "num_generations": 2, "beta": 0.1}
# The model, the columns of the data, and the trainer's options.
TRAINERS = {
    "SFT": ("gemma2", ("prompt", "completion"), {}),
    "DPO": ("phi", ("prompt", "chosen", "rejected"), {"use_weighting": True}),
    "KTO": ("granite", ("prompt", "completion", "label"), {}),
    "GRPO": ("tied llama", ("prompt",), REWARDED),
    "RLOO": ("cohere", ("prompt",), REWARDED),
    "Distillation": ("phi", ("prompt",), GENERATING),
}


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, unk_token="t1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", eos_token="t2")


def dataset(columns):
    generator = torch.Generator().manual_seed(0)

    def cell(column, row):
        words = torch.randint(3, VOCABULARY, (2 + (row + len(column)) % 3,), generator=generator)
        return row % 2 == 0 if column == "label" else "".join(f" t{word}" for word in words)

    rows = {column: [cell(column, row) for row in range(8)] for column in columns}
    return pytest.importorskip("datasets").Dataset.from_dict(rows)


def sum_of_tokens(completion_ids, **_):
    return [sum(tokens) / 100 for tokens in completion_ids]


def saved_model(name, folder):
    """A trainer loads its reference model from where the model came from."""
    if not (folder / name).exists():
        tiny(TRAINERS[name][0]).save_pretrained(folder / name)
    return folder / name


def build_trainer(name, folder, model=None, lora=False, **changes):
    trl = pytest.importorskip("trl")
    _, columns, options = TRAINERS[name]
    if model is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(saved_model(name, folder))
    others = {}
    if name in ("GRPO", "RLOO"):
        others["reward_funcs"] = sum_of_tokens
    if name == "Distillation":
        others["teacher_model"] = tiny("gemma2", hidden_size=24)
    if lora:
        kind = pytest.importorskip("peft").LoraConfig
        others["peft_config"] = kind(task_type="CAUSAL_LM", r=2, target_modules=["v_proj"], init_lora_weights=False)
    common = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    config = getattr(trl, f"{name}Config")(str(folder), **{**common, **options, **changes})
    torch.manual_seed(0)
    kind = getattr(trl, f"{name}Trainer")
    return kind(model, args=config, train_dataset=dataset(columns), processing_class=tokenizer(), **others)


def trained_weights(model):
    values = [value.detach() for value in model.parameters() if value.requires_grad]
    return torch.cat([(value.full_tensor() if isinstance(value, DTensor) else value).flatten() for value in values])


def train(trainer):
    """What each step logged, apart from times, and the change of the trained weights."""
    before = trained_weights(trainer.model)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(logs) == 2
    untimed = [
        {key: value for key, value in log.items() if "time" not in key and "per_second" not in key} for log in logs
    ]
    return untimed, trained_weights(trainer.model) - before


def assert_same_training(actual, expected):
    for log, expected_log in zip(actual[0], expected[0], strict=True):
        assert log["grad_norm"] > 0
        # The floor is for differences of log-probabilities near 20, such as DPO's rewards.
        assert log == pytest.approx(expected_log, rel=1e-5, abs=2e-6, nan_ok=True)
    assert_same_tensors({"changes": actual[1]}, {"changes": expected[1]})


def op_of(name):
    return "linear_distill_loss" if name == "Distillation" else "linear_token_stats"


@contextlib.contextmanager
def spy_on(name):
    with mock.patch.object(tk, name, wraps=getattr(tk, name)) as spy:
        yield spy
