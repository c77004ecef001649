from .affine_warp import AffineWarp
from .layers import AppendCoordinates, MaskedLinear, PreviousDifference
from .networks import Denoiser, FramePredictor, Segmenter
from .unet import UNet

__all__ = [
    "AffineWarp",
    "AppendCoordinates",
    "Denoiser",
    "FramePredictor",
    "MaskedLinear",
    "PreviousDifference",
    "Segmenter",
    "UNet",
]
