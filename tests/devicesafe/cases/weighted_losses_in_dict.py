"""One weighted criterion per task is kept in a plain dict. The criteria have no parameters, but
their weight buffers are left on the CPU."""

import torch
from torch import nn

SOURCE = "https://github.com/Lightning-AI/pytorch-lightning/issues/2984"
FAILS_ON = "gpu"


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        criteria = {task: nn.CrossEntropyLoss(torch.rand(3) + 0.5) for task in ("shape", "colour")}
        self.criteria = criteria  # fault

    def forward(self, logits, labels):
        pairs = zip(self.criteria.values(), logits.unbind(1), labels.unbind(1), strict=True)
        return sum(criterion(scores, truth) for criterion, scores, truth in pairs)


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        criteria = {task: nn.CrossEntropyLoss(torch.rand(3) + 0.5) for task in ("shape", "colour")}
        self.criteria = nn.ModuleDict(criteria)

    def forward(self, logits, labels):
        pairs = zip(self.criteria.values(), logits.unbind(1), labels.unbind(1), strict=True)
        return sum(criterion(scores, truth) for criterion, scores, truth in pairs)


def inputs() -> tuple:
    return torch.randn(4, 2, 3), torch.randint(3, (4, 2))
