"""A crop shows the same part of the scene in every image that it is given."""

import pytest
import torch

from devicesafe.images.crops import Crop


def enlarged(image, scale):
    return image.repeat_interleave(scale[0], -2).repeat_interleave(scale[1], -1)


@pytest.mark.parametrize("scale", [(2, 2), (3, 3), (1, 4)])
@pytest.mark.parametrize("size", [4, 11, 40, None])  # 11 pads one side, and 40 both, repeatedly
@pytest.mark.parametrize("augment", [False, True])
def test_whole_multiples_stay_aligned(scale, size, augment):
    low, crop = torch.arange(9 * 14).view(9, 14), Crop(size, augment)
    high = enlarged(low, scale)
    for seed in range(6):
        torch.manual_seed(seed)
        (alone,) = crop(low)
        expected = [alone, enlarged(alone, scale)]
        torch.manual_seed(seed)
        torch.testing.assert_close(crop(low, high), expected)
        torch.manual_seed(seed)
        arrays = crop.cut_arrays(high.numpy(), low.numpy())
        torch.testing.assert_close([torch.from_numpy(each) for each in arrays[::-1]], expected)


@pytest.mark.parametrize("shape", [(12, 24), (16, 8), (8, 17), (17, 32)])
def test_other_sizes_are_refused(shape):
    images = torch.zeros(8, 16), torch.zeros(shape)
    with pytest.raises(ValueError, match="whole multiples"):
        Crop(4, augment=True)(*images)
    with pytest.raises(ValueError, match="whole multiples"):
        Crop(4, augment=False).cut_arrays(*(image.numpy() for image in images))


@pytest.mark.parametrize("seed", range(4))
def test_it_draws_the_top_the_left_and_the_flip(seed):
    """Stored runs continue with the same samples only as long as this holds."""
    image = torch.arange(9 * 14).view(9, 14)
    torch.manual_seed(seed)
    top, left, flip, after = torch.randint(6, ()), torch.randint(11, ()), *torch.rand(2)
    expected = image[top : top + 4, left : left + 4]
    torch.manual_seed(seed)
    crops = Crop(4, augment=True)(image, image)
    torch.testing.assert_close(crops, [expected.flip(1) if flip < 0.5 else expected] * 2)
    assert torch.rand(()) == after
