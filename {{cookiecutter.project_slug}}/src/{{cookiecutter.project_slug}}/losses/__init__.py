from importlib.util import find_spec

from .weighted_sum import WeightedSum as WeightedSum

# You may delete each of these files that your configs do not name.
if find_spec(".fused_gradient", __name__):
    from .fused_gradient import FusedGradientLoss as FusedGradientLoss
if find_spec(".gradient", __name__):
    from .gradient import GradientLoss as GradientLoss
if find_spec(".segmentation", __name__):
    from .segmentation import SegmentationLoss as SegmentationLoss
