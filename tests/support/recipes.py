"""Small versions of the recipes that researchers bring, each with its settings."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import mine
from demo.objective import Objective


def data(target):
    """In batches of 8, an epoch of 41 ends on one sample, so the other devices get none."""
    counts = {"train": 41, "val": 11}
    return [f"data.{split}={{_target_: {target}, count: {n}}}" for split, n in counts.items()]


class Critic(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1))


class Adversarial(Objective):
    def __init__(self, model, loss, critic):
        super().__init__(model, loss)
        self.critic = critic

    def phases(self):
        return {"critic": [self.critic], "main": [self.model]}

    def forward(self, input, target, phase="main"):
        fake = self.model(input)
        if phase == "critic":
            return (F.softplus(self.critic(fake)) + F.softplus(-self.critic(target))).mean(), fake
        fooling = F.softplus(-self.critic(fake)).mean()
        return {"loss": self.loss(fake, target) + fooling, "fooling": fooling}, fake


class Sentences(torch.utils.data.Dataset):
    """Sentences of one to six tokens. A sentence of one token has nothing to predict."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        tokens = [(index + 3 * place**2) % 9 for place in range(1 + index * 7 % 6)]
        return {"tokens": tokens, "name": f"sentence {index}"}


class Pad:
    """Collates sentences into padded tokens, and the next token at each place as the target."""

    def __call__(self, samples):
        rows = [torch.tensor(sample["tokens"]) for sample in samples]
        following = [F.pad(row[1:], (0, 1), value=-100) for row in rows]
        input = {"tokens": pad_sequence(rows, True), "names": [each["name"] for each in samples]}
        return input, pad_sequence(following, True, -100)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 5), nn.Linear(5, 9)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, names):
        assert len(names) == len(tokens)
        return self.head(self.embedding(tokens).cumsum(1).tanh()).transpose(1, 2)


class Keywords(Objective):
    """Passes the input dict to the model as keyword arguments."""

    def forward(self, input, target, phase="main"):
        logits = self.model(**input)
        return self.loss(logits, target), logits


class UncountedTokenLoss(nn.Module):
    """A mean over tokens. Without a token it divides by zero, and so does its gradient."""

    def forward(self, logits, target):
        counted = target >= 0
        losses = F.cross_entropy(logits, target * counted, reduction="none")
        return (losses * counted).sum() / counted.sum()


class TokenLoss(UncountedTokenLoss):
    def count(self, target):
        return (target >= 0).sum()


class Classes(mine.Points):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], index % 3


class Contrastive(nn.Module):
    """Matches each prediction to its own target among all targets of the batch."""

    def __init__(self, whole_batch=True):
        super().__init__()
        self.whole_batch, self.scale = whole_batch, nn.Parameter(torch.ones(1))

    def forward(self, prediction, target):
        logits = -self.scale * (prediction - target.T).square()
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


class WithoutGradient(torch.autograd.Function):
    """Puts its second argument into the graph, but gives it no gradient."""

    @staticmethod
    def forward(ctx, y, ignored):
        return y.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Experts(nn.Module):
    """One layer never gets a gradient, and another only from a few samples."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = (nn.Linear(4, 1) for _ in range(3))

    def forward(self, x):
        y, chosen = WithoutGradient.apply(self.common(x), self.never.bias), x[:, :1] > 1.2
        return y + chosen * self.rare(x) if chosen.any() else y


class NormalisedNet(nn.Sequential):
    def __init__(self, dropout=0.3):
        features = nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 2, bias=False), nn.BatchNorm1d(3)
        super().__init__(*features, nn.Flatten(), nn.Dropout(dropout), nn.Linear(9, 1))


class SpectralNet(nn.Sequential):
    """Each forward pass reads its buffers and updates them."""

    def __init__(self):
        super().__init__(nn.utils.spectral_norm(nn.Linear(4, 9)), nn.Tanh(), nn.Linear(9, 1))


class Checkpointed(mine.Net):
    def forward(self, x):
        return checkpoint(self[3], self[1](self[0](x)), use_reentrant=self.training)


NET = "model={_target_: mine.Net}"
LANGUAGE = [
    *data("recipes.Sentences"),
    "data.collate={_target_: recipes.Pad}",
    "model={_target_: recipes.LanguageModel}",
    "objective={_target_: recipes.Keywords}",
]
CLASSES = [*data("recipes.Classes"), "model.out_features=3"]
CLASS_WEIGHTS = "{_target_: torch.nn.CrossEntropyLoss, weight: [1, 5, 0.2]}"
EMA = "trainer.callbacks.ema={_target_: lightning.pytorch.callbacks.EMAWeightAveraging, decay: 0.8}"

# These equal a plain loop over whole batches.
PLAIN = {
    "gan": [
        NET,
        "objective={_target_: recipes.Adversarial, critic: {_target_: recipes.Critic}}",
        "optimizers.critic={_target_: torch.optim.SGD, lr: 0.2}",
    ],
    "tokens": [*LANGUAGE, "loss={_target_: torch.nn.CrossEntropyLoss}"],
    "own_count": [*LANGUAGE, "loss={_target_: recipes.TokenLoss}"],
    "class_weights": [*CLASSES, f"loss={CLASS_WEIGHTS}"],
    "contrastive": [NET, "loss={_target_: recipes.Contrastive}"],
    "contrastive_term": [
        NET,
        "loss={_target_: demo.losses.WeightedSum}",
        "loss.terms={pairs: {_target_: recipes.Contrastive}, l1: {_target_: torch.nn.L1Loss}}",
    ],
    "groups": [NET, "param_groups={model.0.*: {lr: 0.2}, '*.bias': {weight_decay: 0, lr: 0.01}}"],
    "unused": ["model={_target_: recipes.Experts}"],
}
# These are the same on any device count only because the split is fixed.
FIXED_SPLIT = {
    "batchnorm": ["model={_target_: recipes.NormalisedNet}", "micro_batch_size=2"],
    "spectral": ["model={_target_: recipes.SpectralNet}", "micro_batch_size=2"],
    "ema": ["model={_target_: recipes.NormalisedNet}", "micro_batch_size=2", EMA],
}
COMMON = [
    "data.val.count=11",
    "optimizer={_target_: torch.optim.SGD, lr: 0.05, momentum: 0.9, weight_decay: 0.1}",
    "trainer.max_steps=14",
    "trainer.val_check_interval=6",
]


def settings(name):
    """The overrides that train one recipe of PLAIN or FIXED_SPLIT."""
    return [*COMMON, *(PLAIN | FIXED_SPLIT)[name]]
