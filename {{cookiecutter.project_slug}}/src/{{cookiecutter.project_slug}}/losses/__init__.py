from .fused_gradient import FusedGradientLoss
from .gradient import GradientLoss
from .segmentation import SegmentationLoss
from .weighted_sum import WeightedSum

__all__ = ["FusedGradientLoss", "GradientLoss", "SegmentationLoss", "WeightedSum"]
