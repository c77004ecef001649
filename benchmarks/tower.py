"""A network of any size for the denoise task: an MLP on each pixel."""

from torch import Tensor, nn


class Block(nn.Sequential):
    """It has 8 * width**2 parameters."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Tower(nn.Sequential):
    def __init__(self, width: int, depth: int) -> None:
        blocks = [Block(width) for _ in range(depth)]
        super().__init__(nn.Linear(3, width), *blocks, nn.Linear(width, 3))

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.movedim(1, -1)).movedim(-1, 1)
