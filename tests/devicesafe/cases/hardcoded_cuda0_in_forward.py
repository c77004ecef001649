"""A token loss allocates its result on cuda:0 by name. That works on the first GPU and fails for
logits on any other."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/unslothai/unsloth/issues/996"
FAILS_ON = "data_parallel"


class Broken(nn.Module):
    def forward(self, logits, labels):
        total = torch.zeros(len(logits), dtype=logits.dtype, device="cuda:0")  # fault
        for step_logits, step_labels in zip(logits.unbind(1), labels.unbind(1), strict=True):
            total = total + F.cross_entropy(step_logits, step_labels, reduction="none")
        return total


class Fixed(nn.Module):
    def forward(self, logits, labels):
        total = logits.new_zeros(len(logits))
        for step_logits, step_labels in zip(logits.unbind(1), labels.unbind(1), strict=True):
            total = total + F.cross_entropy(step_logits, step_labels, reduction="none")
        return total


def inputs() -> tuple:
    return torch.randn(4, 3, 7), torch.randint(7, (4, 3))
