"""Networks and losses that look at the whole batch, and a plain loop to compare them with."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from demo.objective import Objective


class Blobs(torch.utils.data.Dataset):
    """Images [2, 6, 6] with masks, of which some are nearly empty."""

    def __init__(self, count):
        generator = torch.Generator().manual_seed(count)
        self.images = torch.randn(count, 2, 6, 6, generator=generator)
        self.images += torch.randn(count, 1, 1, 1, generator=generator)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], (self.images[index, :1] > 0.5).float()


class NormAndActivation(nn.BatchNorm2d):
    """As timm's layers do, it calls F.batch_norm itself, and adds to it."""

    def forward(self, x):
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.silu(F.batch_norm(x, *state, self.training, 0.3, self.eps))


class Block(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.first, self.second = (nn.Conv2d(4, 4, 3, padding=1, bias=False) for _ in range(2))
        self.first_norm, self.second_norm = nn.BatchNorm2d(4), norm(4)

    def forward(self, x):
        y = self.first_norm(self.first(x)).relu_()
        return F.relu(x + self.second_norm(self.second(y)))


class ResNet(nn.Sequential):
    def __init__(self):
        stem = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        super().__init__(*stem, Block(), Block(), nn.Conv2d(4, 1, 1))


class OtherNorms(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4, affine=False, momentum=None), nn.Tanh()
        )
        self.blocks = nn.Sequential(Block(NormAndActivation), Block(nn.SyncBatchNorm))
        self.unused = Block()
        self.head = nn.Conv2d(4, 1, 1)

    def forward(self, x):
        features = self.blocks(self.stem(x))
        self.unused(features)  # as an auxiliary head that the loss leaves out
        return self.head(features)


class Checkpointed(ResNet):
    def forward(self, x):
        *stem, first, second, head = self
        x = checkpoint(first, nn.Sequential(*stem)(x), use_reentrant=False)
        return head(checkpoint(second, x, use_reentrant=self.training))


class Plain(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 1, 1))


class SkipsABlock(ResNet):
    """Runs its last block only on the second device."""

    def forward(self, x):
        is_second = x.device.index == 1 or (
            torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        )
        for number, layer in enumerate(self):
            x = x if number == 4 and not is_second else layer(x)
        return x


class Dice(nn.Module):
    def forward(self, logits, mask):
        predicted = logits.sigmoid()
        return 1 - (2 * (predicted * mask).sum() + 1) / (predicted.sum() + mask.sum() + 1)


class Summed(nn.Module):
    def forward(self, logits, mask):
        errors = (logits - mask).square()
        return {"loss": errors.sum() / 100, "mean": errors.mean()}


class SumAndMean(nn.Module):
    def forward(self, logits, mask):
        return (logits - mask).square().sum() / 100 + logits.abs().mean()


class OwnDice(Objective):
    """Keeps a loss of its own, and divides a summed one by the samples."""

    def __init__(self, model, loss):
        super().__init__(model, loss)
        self.dice = Dice()

    def forward(self, input, target, phase="main"):
        logits = self.model(input)
        return self.dice(logits, target) + logits.square().sum() / len(input) / 100, logits


class OnlyOnForeground(nn.Module):
    """A micro-batch without foreground gives a constant, so its own loss reaches no layer."""

    def forward(self, logits, mask):
        return (logits[mask > 0] - 1).square().mean() if mask.any() else logits.new_zeros(())

    def count(self, mask):
        return mask.sum()


class GradientPenalty(Objective):
    def forward(self, input, target, phase="main"):
        with torch.enable_grad():
            logits = self.model(input.requires_grad_())
            (slope,) = torch.autograd.grad(logits.tanh().sum(), input, create_graph=True)
        return self.loss(logits, target) + slope.square().mean(), logits


class SummedByHand(Objective):
    def forward(self, input, target, phase="main"):
        return (self.model(input) - target).abs().sum() / 100, None


# The model, the loss and the objective.
CASES = {
    "batchnorm": (ResNet, nn.BCEWithLogitsLoss, Objective),
    "sum": (Plain, Summed, Objective),
    "dice": (Plain, Dice, Objective),
    "batchnorm_and_dice": (ResNet, Dice, Objective),
    "other_norms": (OtherNorms, nn.MSELoss, Objective),
    "sum_and_mean": (Plain, SumAndMean, Objective),
    "sum_in_the_objective": (ResNet, nn.MSELoss, SummedByHand),
    "dice_in_the_objective": (Plain, nn.MSELoss, OwnDice),
    "constant_loss": (ResNet, OnlyOnForeground, Objective),
    "checkpointed": (Checkpointed, nn.MSELoss, Objective),
    "gradient_penalty": (ResNet, nn.MSELoss, GradientPenalty),
}
# In batches of 8, an epoch of 17 ends on one sample, so the other devices get none.
SAMPLES, STEPS = 17, 7


def settings(name):
    kinds = zip(("model", "loss", "objective"), CASES[name], strict=True)
    return [
        *(f"{key}={{_target_: {kind.__module__}.{kind.__name__}}}" for key, kind in kinds),
        f"data.train={{_target_: batch_level.Blobs, count: {SAMPLES}}}",
        "data.val={_target_: batch_level.Blobs, count: 11}",
        "optimizer={_target_: torch.optim.SGD, lr: 0.05, momentum: 0.9, weight_decay: 0.1}",
        f"trainer.max_steps={STEPS}",
        "trainer.timeout=60",
    ]


def train_plainly(name, first_weights, batches, passes=1):
    """Returns the weights and buffers after the batches of indices, and the validation loss."""
    model, loss, objective = CASES[name]
    objective = objective(model(), loss())
    objective.load_state_dict(first_weights)
    optimizer = torch.optim.SGD(objective.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)

    def loss_on(dataset, indices):
        result, _ = objective(*torch.utils.data.default_collate([dataset[i] for i in indices]))
        return result["loss"] if isinstance(result, dict) else result

    for indices in batches:
        optimizer.zero_grad()
        for part in filter(None, (indices[start::passes] for start in range(passes))):
            if (loss := loss_on(Blobs(SAMPLES), part)).requires_grad:
                (loss * len(part) / len(indices)).backward()
        optimizer.step()
    objective.eval()
    scores = [loss_on(Blobs(11), part).item() * len(part) for part in (range(8), range(8, 11))]
    return objective.state_dict(), sum(scores) / 11
