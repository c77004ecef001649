from importlib.util import find_spec

from .networks import Denoiser as Denoiser
from .networks import FramePredictor as FramePredictor
from .networks import Segmenter as Segmenter
from .previous_difference import PreviousDifference as PreviousDifference
from .unet import UNet as UNet

# These files are examples, which you may delete.
if find_spec(".affine_warp", __name__):
    from .affine_warp import AffineWarp as AffineWarp
if find_spec(".upscaler", __name__):
    from .upscaler import Upscaler as Upscaler
if find_spec(".layers", __name__):
    from .layers import AppendCoordinates as AppendCoordinates
    from .layers import MaskedLinear as MaskedLinear
