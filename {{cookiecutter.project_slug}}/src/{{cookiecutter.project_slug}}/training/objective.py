"""The model and its loss as one module, which is what DataParallel replicates."""

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import InputError


class Objective(nn.Module):
    """A loss gives a mean over samples, or a dict of such means with the total under "loss"."""

    def __init__(self, model: nn.Module, loss: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.loss = loss

    def forward(
        self, input: Any, target: Any, keep_prediction: bool = False
    ) -> tuple[dict[str, Tensor], Any]:
        prediction = self.model(input)
        value = self.loss(prediction, target)
        means = value if isinstance(value, dict) else {"loss": value}
        if "loss" not in means or any(mean.numel() != 1 for mean in means.values()):
            raise InputError('the loss must give one number, or a dict of them that holds "loss".')
        rows = len(next(leaf for leaf in tree_leaves(input) if isinstance(leaf, Tensor)))
        # Sums add up over uneven chunks, where means do not.
        sums = {name: mean.reshape(1) * rows for name, mean in means.items()}
        return sums, prediction if keep_prediction else None
