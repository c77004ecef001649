from torch import Tensor


def require_same_shape(prediction: Tensor, target: Tensor) -> None:
    """Refuses shapes that differ, since broadcasting would give a plausible but wrong loss."""
    if prediction.shape != target.shape or prediction.dim() != 4:
        raise ValueError(
            "prediction and target must have the same shape [B, C, H, W], "
            f"not {list(prediction.shape)} and {list(target.shape)}"
        )
