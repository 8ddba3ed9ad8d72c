import torch
import torch.nn.functional as F

# No count of ranks divides the classes.
CLASSES, HIDDEN = 37, 8
OPTIONS = {
    "class_weight": torch.linspace(0.5, 2, CLASSES),
    "label_smoothing": 0.1,
    "logit_scale": 3.0,
    "softcap": 2.0,
}


def batch(seed=0, device="cpu", classes=CLASSES):
    """Hidden states, labels and a weight for each token. The count of labels depends on the seed."""
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(2, 6, HIDDEN, generator=generator)
    target = torch.randint(classes, (2, 6), generator=generator)
    target[0, : 1 + seed] = -100
    return hidden.to(device), target.to(device), torch.rand(2, 6, generator=generator).to(device)


def stock_loss(logits, target, token_weight=1, class_weight=None, label_smoothing=0.0, logit_scale=1.0, softcap=None):
    """The sum over the tokens."""
    logits = logit_scale * logits
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    class_weight = None if class_weight is None else class_weight.to(logits.device)
    losses = F.cross_entropy(logits.mT, target, class_weight, label_smoothing=label_smoothing, reduction="none")
    return (token_weight * losses).sum()
