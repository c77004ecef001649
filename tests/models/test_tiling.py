"""Large images run in tiles, and give the whole image's output."""

import sys

import pytest
import torch
from PIL import Image
from torch import nn

from demo import models
from devicesafe import virtual_gpus
from devicesafe.images import tiling
from rendering import SLUGS, own_config
from running import ON_CPU, python, run, summary, torchrun

exhaustive = pytest.mark.exhaustive
NETWORKS = [models.Denoiser, models.FramePredictor, models.Segmenter]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_SIZE", 64)
    monkeypatch.setattr(tiling, "LARGEST_WHOLE_IMAGE", 64 * 64)
    monkeypatch.setattr("devicesafe.failures._warned", set())
    torch.manual_seed(0)


def sensitive(network):
    """With torch's default weights, distant pixels would hardly reach the output."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return network.eval()


def images_for(network, height, width):
    """They brighten to the right, so that tiles differ in their statistics."""
    frames = [4] if isinstance(network, models.FramePredictor) else []
    return torch.rand(2, *frames, 3, height, width) * torch.linspace(0.2, 1, width)


def whole_output(network, images):
    """With gradients on, nothing is tiled."""
    with torch.enable_grad():
        return network(images)


def count_unet_calls(network):
    calls = []
    network.unet.register_forward_pre_hook(lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize(
    ("depth", "height", "width", "tiles"),
    [(1, 129, 67, 6), (2, 131, 257, 6), (2, 1, 4189, 33), (3, 259, 301, 4), (5, 7, 2051, 3)],
)
def test_tiles_give_the_whole_output(kind, depth, height, width, tiles, capsys):
    network = sensitive(kind(width=4, depth=depth))
    images = images_for(network, height, width)
    expected, calls = whole_output(network, images), count_unet_calls(network)
    with torch.inference_mode():
        torch.testing.assert_close(
            network(images), expected, rtol=0, atol=0.1 / 255, check_stride=False
        )
    assert len(calls) == tiles
    assert not capsys.readouterr().err


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_the_margin_exceeds_the_receptive_radius(depth):
    """A NaN spreads to every output that depends on it, whatever the weights."""
    unet = models.UNet(1, 1, width=1, depth=depth)
    middle = 2 * unet.tile_margin
    for position in range(middle, middle + 2**depth):
        row = torch.zeros(1, 1, 1, 2 * middle)
        row[..., position] = torch.nan
        reached = unet(row).flatten().isnan().nonzero()
        assert 0 < (reached - position).abs().max() < unet.tile_margin


@torch.no_grad()
def test_training_and_small_images_run_whole():
    network = models.Denoiser(width=2)
    calls = count_unet_calls(network)
    network.train()(images_for(network, 200, 200))
    network.eval()(images_for(network, 16, 256))
    assert len(calls) == 2


class ChannelAttention(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True).sigmoid()


EDITS = {
    "GroupNorm": lambda: nn.GroupNorm(1, 16),
    "attention": ChannelAttention,
    "a larger kernel": lambda: nn.Conv2d(16, 16, 11, padding=5),
    "coordinates": lambda: nn.Sequential(models.AppendCoordinates(), nn.Conv2d(18, 16, 1)),
}


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_a_unet_that_sees_further_runs_whole_and_says_so_once(kind, edit, capsys):
    network = kind(width=4)
    network.unet.down[-1].append(EDITS[edit]())
    images = images_for(sensitive(network), 40, 300)
    for _ in range(2):
        torch.testing.assert_close(network(images), whole_output(network, images), rtol=0, atol=0)
    assert capsys.readouterr().err.count("its tiles disagree") == 1


@torch.no_grad()
def test_a_wider_margin_lets_a_larger_kernel_run_in_tiles(capsys):
    network = models.Denoiser(width=4)
    network.unet.down[-1].append(EDITS["a larger kernel"]())
    network.unet.tile_margin *= 2
    images = images_for(sensitive(network), 40, 300)
    torch.testing.assert_close(network(images), whole_output(network, images), rtol=0, atol=1e-4)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "head", [nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), nn.Upsample(scale_factor=2)]
)
@torch.no_grad()
def test_a_classifier_or_an_upscaler_runs_whole(head, capsys):
    class Edited(models.Denoiser):
        @tiling.tiled()
        def forward(self, images):
            return head(self.unet(images))

    network = Edited(width=2).eval()
    images = images_for(network, 40, 300)
    torch.testing.assert_close(network(images), whole_output(network, images), rtol=0, atol=0)
    assert "not a float map of the image's size" in capsys.readouterr().err


@torch.no_grad()
def test_another_backbone_runs_whole(capsys):
    network = models.Denoiser().eval()
    network.unet = nn.GroupNorm(1, 3)
    calls = count_unet_calls(network)
    network(images_for(network, 40, 300))
    assert len(calls) == 1
    assert not capsys.readouterr().err


@torch.no_grad()
def test_rounding_under_autocast_is_no_disagreement(capsys):
    network = sensitive(models.Segmenter())
    images = images_for(network, 40, 300)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            network(images), whole_output(network, images), rtol=0.02, atol=0.1
        )
    assert not capsys.readouterr().err


@torch.no_grad()
def test_data_parallel():
    network = sensitive(models.Segmenter(width=4))
    images = images_for(network, 40, 300)
    expected, calls = whole_output(network, images), count_unet_calls(network)
    with virtual_gpus(2):
        found = [part.cpu() for part in nn.DataParallel(network.cuda())(images.cuda())]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    assert len(calls) == 2 * 3


@exhaustive
@torch.no_grad()
def test_a_compiled_network_runs_in_tiles():
    network = sensitive(models.Segmenter(width=4))
    images = images_for(network, 40, 300)
    expected, calls = whole_output(network, images), count_unet_calls(network)
    found = torch.compile(network, backend="aot_eager")(images)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    assert len(calls) == 3


@exhaustive
@torch.no_grad()
def test_a_graph_exported_on_a_large_image_takes_any_size():
    network = sensitive(models.Denoiser(width=2))
    free = {axis: torch.export.Dim.DYNAMIC for axis in (2, 3)}
    graph = torch.export.export(network, (images_for(network, 40, 300),), dynamic_shapes=[free])
    images = images_for(network, 33, 21)
    torch.testing.assert_close(graph.module()(images), network(images))


@exhaustive
@pytest.mark.parametrize("layers", ["[]", "[Conv2d]"])
def test_fsdp_validates_a_large_image_on_one_rank_and_a_small_one_on_the_other(workdir, layers):
    (workdir / "val").mkdir()
    Image.effect_noise((1100, 1000), 50).save("val/large.png")
    Image.effect_noise((40, 30), 50).save("val/small.png")
    settings = ["train", *own_config("denoise"), "data.val.root=val", "data.val.crop=null"]
    settings += ["model.width=2", "trainer.max_steps=1", "optimizer.lr=0"]
    run(python(*settings, ON_CPU, "run_dir=one"))
    sharding = ["trainer.strategy=fsdp", f"trainer.shard={layers}", "trainer.timeout=60"]
    stderr = run(torchrun(2, *settings, *sharding, "run_dir=two")).stderr
    assert summary("two")["val"] == pytest.approx(summary("one")["val"], rel=1e-5)
    assert ("runs large images whole" in stderr) == (layers != "[]")


@exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")
@pytest.mark.parametrize("task", ["denoise", "frames", "segment"])
def test_predict_takes_under_2_gb_at_24_megapixels(workdir, task):
    (workdir / "large").mkdir()
    image = Image.effect_noise((60, 40), 50).convert("RGB").resize((6000, 4000))
    for number in range(5 if task == "frames" else 1):
        image.save(f"large/{number}.jpg")
    package = SLUGS[task]
    run(python("train", *own_config(task), "trainer.max_steps=1", "run_dir=run", package=package))
    arguments = ["run/checkpoints/last.ckpt", "large", "--out=out", ON_CPU]
    # A child's peak is at least its parent's, so a small process stands between.
    measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    measure += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-c", measure, *python("predict", *arguments, package=package)]
    assert 1024 * int(run(command, timeout=900).stdout.split()[-1]) < 2e9
    (written,) = (workdir / "out").iterdir()
    with Image.open(written) as prediction:
        assert prediction.size == (6000, 4000)
