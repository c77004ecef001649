import pytest
import torch
import torch.nn.functional as F

from demo.metrics import PSNR, IoU


def test_psnr_is_a_mean_over_images():
    errors = torch.tensor([0.1, 0.01])[:, None, None, None].expand(2, 3, 4, 4)
    assert PSNR()(errors, torch.zeros(2, 3, 4, 4)).item() == pytest.approx((20 + 40) / 2)


def test_iou_pools_pixels_and_leaves_out_ignored_pixels_and_absent_classes():
    iou = IoU(classes=3)
    for predicted, mask in (([1, 1, 0], [1, 0, 1]), ([2, 2, 1], [2, -1, 1])):
        logits = F.one_hot(torch.tensor([[predicted]]), 4).movedim(-1, 1)
        iou.update([logits], [torch.tensor([[mask]])])
    assert iou.compute().item() == (2 / 4 + 1 / 1) / 2
