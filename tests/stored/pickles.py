"""What the stored pickles hold, and how each is called.

`python tests/stored/pickles.py FOLDER` stores them and their results, from whichever tkernels it imports.
"""

import pickle
import sys
from pathlib import Path

import torch
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD
from transformers import GraniteConfig, GraniteForCausalLM

import tkernels as tk
from tkernels.integrations import torchvision, transformers


def wave(*shape):
    """Values that depend on no generator, and so on no version of torch."""
    return torch.arange(torch.Size(shape).numel()).mul(1.7).sin().view(shape)


def with_wavy_weights(model):
    for parameter in model.parameters():
        parameter.detach().copy_(0.5 * wave(*parameter.shape))
    return model


def losses():
    return {
        "CrossEntropyLoss": tk.nn.CrossEntropyLoss(wave(3) + 2, label_smoothing=0.1, softcap=2.0, ignore_index=1),
        "GammaNLLLoss": tk.nn.GammaNLLLoss(reduction="sum"),
        "HingeLoss": tk.nn.HingeLoss(margin=0.5, squared=True, weight=wave(4) + 2),
        "LinearCrossEntropyLoss": tk.nn.LinearCrossEntropyLoss(logit_scale=0.5, z_loss=0.1),
        "NLLLoss": tk.nn.NLLLoss(wave(3) + 2, reduction="none"),
        "RetinaNetLoss": tk.nn.RetinaNetLoss(alpha=0.5, gamma=1.5),
        "SSDLoss": tk.nn.SSDLoss(rule="per_prediction", negative_ratio=1.0),
        "gamma_nll_loss": tk.gamma_nll_loss,
        "BCEWithLogitsLoss": tk.nn.BCEWithLogitsLoss(pos_weight=wave(4) + 2),
        "BoxIoULoss": tk.nn.BoxIoULoss(kind="ciou"),
        "DistillLoss": tk.nn.DistillLoss(divergence="reverse_kl", hard_weight=0.25),
        "LinearDistillLoss": tk.nn.LinearDistillLoss(divergence="jsd", beta=0.25, memory_budget=128),
        "MultiMarginLoss": tk.nn.MultiMarginLoss(margin=0.5),
        "SigmoidFocalLoss": tk.nn.SigmoidFocalLoss(gamma=1.5),
    }


def records():
    log_probs, indices = wave(4, 5).log_softmax(-1).topk(2)
    return {
        "TopKTeacher": tk.TopKTeacher(indices, log_probs),
        "LinearTeacher": tk.LinearTeacher(wave(4, 6), wave(3, 6), softcap=2.0),
        "GroundTruth": loss_arguments("SSDLoss")[2],
        "TokenStats": tk.TokenStats(wave(4), argmax=indices[:, 0]),
    }


def loss_arguments(name):
    labels = torch.tensor([0, 2, 1, 2])
    anchors = torch.tensor([[0.0, 0, 4, 5], [0, 0, 4, 9], [5, 5, 9, 9]])
    truth = tk.GroundTruth(torch.tensor([[0.0, 0, 4, 4]]), labels[1:2], torch.tensor([0, 1]))
    if name in ("SSDLoss", "RetinaNetLoss"):
        return wave(1, 3, 3), wave(1, 3, 4), truth, anchors
    if name in ("GammaNLLLoss", "gamma_nll_loss"):
        return wave(4) + 2, 0.5, wave(4) + 3, labels > 0
    if name in ("HingeLoss", "BCEWithLogitsLoss"):
        return wave(4), labels > 0
    if name == "BoxIoULoss":
        return anchors + wave(3, 4), anchors
    if name == "DistillLoss":
        return wave(4, 5).flip(0), records()["TopKTeacher"], labels
    if name == "LinearDistillLoss":
        return wave(4, 2), wave(3, 2), records()["LinearTeacher"], labels
    return (wave(4, 2), wave(3, 2), labels) if name == "LinearCrossEntropyLoss" else (wave(4, 3), labels)


def detector(name):
    backbone = torch.nn.Conv2d(3, 1, 1, stride=8)
    if name == "ssd":
        backbone.out_channels = [1]
        return with_wavy_weights(SSD(backbone, DefaultBoxGenerator([[2]], scales=[0.3, 0.5]), (32, 32), 3))
    backbone.out_channels = 1
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    return with_wavy_weights(RetinaNet(backbone, 3, min_size=32, max_size=32, anchor_generator=anchors))


def detector_arguments(box=(5.0, 4.0, 22.0, 20.0), label=2):
    return [wave(3, 32, 32)], [{"boxes": torch.tensor([box]), "labels": torch.tensor([label])}]


def language_model():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    return with_wavy_weights(GraniteForCausalLM(GraniteConfig(vocab_size=9, logits_scaling=2.0, **sizes))).train()


def language_arguments(label=5):
    return {"input_ids": torch.tensor([[3, 4, 5, 6]]), "labels": torch.tensor([[3, 4, label, 6]])}


def store_patch(model, file, **options):
    """Only what the patch adds to each module. The model's own classes change with each version of transformers."""
    modules = dict(model.named_modules())
    stock = {name: set(vars(module)) for name, module in modules.items()}
    transformers.patch(model, **options)
    added = {name: {k: v for k, v in vars(module).items() if k not in stock[name]} for name, module in modules.items()}
    pickler = pickle.Pickler(file)
    pickler.persistent_id = lambda value: next((name for name, module in modules.items() if module is value), None)
    pickler.dump({name: attributes for name, attributes in added.items() if attributes})


def load_patch(model, file):
    unpickler = pickle.Unpickler(file)
    unpickler.persistent_load = model.get_submodule
    for name, attributes in unpickler.load().items():
        vars(model.get_submodule(name)).update(attributes)
    return model


def store(folder):
    modules = losses()
    results = {name: loss(*loss_arguments(name)) for name, loss in modules.items()}
    torch.save(modules, folder / "losses.pt")
    torch.save(records(), folder / "records.pt")
    for name in ("ssd", "retinanet"):
        model = torchvision.patch(detector(name))
        torch.save(model, folder / f"{name}.pt")
        results[name] = model(*detector_arguments())
    model = language_model()
    with (folder / "granite-patch.pickle").open("wb") as file:
        store_patch(model, file, z_loss=0.1, label_smoothing=0.1, memory_budget=128)
    results["granite"] = model(**language_arguments()).loss
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
