"""Published models, built small, get no false error. `make test-recipes` runs this."""

import pytest
import torch

from devicesafe import check, virtual_gpus

pytestmark = pytest.mark.exhaustive
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}


def library(name):
    return pytest.importorskip(name, reason=f"needs {name}: run `make test-recipes`")


def pictures(size=64):
    return torch.randn(8, 3, size, size)


def tokens():
    ids = torch.randint(3, 50, (8, 6))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def assert_no_error(make_module, make_inputs):
    report = check(make_module, make_inputs, timeout=300)
    assert not report.errors, str(report)
    assert not report.skipped, str(report)


TIMM = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {"drop_path_rate": 0.1},
    "test_nfnet": {},
    "test_vit": {"img_size": 64},
    "swin_tiny_patch4_window7_224": dict(img_size=64, window_size=4, embed_dim=12, depths=(2, 2)),
    "mixer_s32_224": {"img_size": 64},
    "levit_128s": {"img_size": 64, "depth": (1, 1, 1)},
}


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    timm = library("timm")
    assert_no_error(lambda: timm.create_model(name, num_classes=5, **TIMM[name]), pictures)


EXPERTS = {"num_key_value_heads": 2, "num_experts_per_tok": 2}
LANGUAGE = {
    "bert": ("MaskedLM", {}),
    "gpt2": ("CausalLM", {}),
    "llama": ("CausalLM", {}),
    "t5": ("Seq2SeqLM", {"d_ff": 32, "d_kv": 8, "decoder_start_token_id": 0}),
    "mamba": ("CausalLM", {}),
    "deberta-v2": ("MaskedLM", {"relative_attention": True, "pos_att_type": ["c2p"]}),
    "mixtral": ("CausalLM", EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": ("CausalLM", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}),
}


@pytest.mark.parametrize("name", LANGUAGE)
def test_a_language_model(name):
    transformers, (head, options) = library("transformers"), LANGUAGE[name]
    config = transformers.AutoConfig.for_model(
        name, use_cache=False, intermediate_size=32, **SMALL, **options
    )
    auto_model = getattr(transformers, f"AutoModelFor{head}")
    assert_no_error(lambda: auto_model.from_config(config), tokens)


def test_whisper():
    transformers = library("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **{f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=50,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=10,
        use_cache=False,
    )
    assert_no_error(
        lambda: transformers.WhisperForConditionalGeneration(config),
        lambda: {"input_features": torch.randn(8, 8, 20), "labels": tokens()["labels"]},
    )


def test_a_diffusion_unet():
    unet = library("diffusers").UNet2DModel
    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")

    def make_module():
        return unet(8, down_block_types=down, up_block_types=up, **BLOCKS)

    # It reads self.dtype, which in diffusers 0.43 raises on a real replica too.
    try:
        with virtual_gpus(1):
            torch.nn.parallel.replicate(make_module().cuda(), [0])[0].dtype  # noqa: B018
        expected = []
    except UnboundLocalError:
        expected = [("data_parallel", "replica")]
    report = check(make_module, lambda: (pictures(8), torch.randint(1000, (8,))), timeout=300)
    assert [(error.setting, error.kind) for error in report.errors] == expected, str(report)


def test_a_conditional_diffusion_unet():
    unet = library("diffusers").UNet2DConditionModel
    down, up = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
    sizes = {"in_channels": 3, "cross_attention_dim": 8, "attention_head_dim": 2}
    assert_no_error(
        lambda: unet(8, down_block_types=down, up_block_types=up, **sizes, **BLOCKS),
        lambda: (pictures(8), torch.randint(1000, (8,)), torch.randn(8, 5, 8)),
    )


def test_a_diffusion_vae():
    vae = library("diffusers").AutoencoderKL
    down, up = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
    assert_no_error(
        lambda: vae(down_block_types=down, up_block_types=up, **BLOCKS), lambda: pictures(8)
    )


@pytest.mark.parametrize("name", ["FasterRCNN", "RetinaNet"])
def test_a_detector_fails_only_under_data_parallel(name):
    torchvision = library("torchvision")
    detection = torchvision.models.detection

    def make_module():
        backbone = torch.nn.Conv2d(3, 8, 8, stride=8)
        backbone.out_channels = 8
        anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
        options = {"anchor_generator": anchors}
        if name == "FasterRCNN":
            options = {"rpn_anchor_generator": anchors, "box_batch_size_per_image": 8}
        return getattr(detection, name)(backbone, 3, min_size=32, max_size=64, **options)

    def make_inputs():
        boxes = torch.tensor([[2.0, 3, 20, 22], [8, 5, 30, 28], [1, 1, 12, 14]])
        targets = [{"boxes": boxes[:n], "labels": torch.ones(n).long()} for n in (2, 3, 3, 2)]
        return [torch.rand(3, 32, width) for width in (32, 40, 36, 44)], targets

    report = check(make_module, make_inputs, timeout=300)
    assert [(e.setting, e.kind) for e in report.errors] == [("data_parallel", "scatter")], str(
        report
    )
