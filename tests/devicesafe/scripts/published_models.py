"""Checks models from timm and transformers, built small. Install those two packages first."""

import sys

import timm
import torch
import transformers

from demo.devicesafe import check

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}


def vision(name, **options):
    def make():
        return timm.create_model(name, num_classes=5, **options)

    return make, lambda: torch.randn(8, 3, 64, 64)


def language(name, head, **options):
    def make():
        config = transformers.AutoConfig.for_model(name, use_cache=False, **SMALL, **options)
        return getattr(transformers, f"AutoModelFor{head}").from_config(config)

    def inputs():
        tokens = torch.randint(3, 50, (8, 6))
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}

    return make, inputs


MODELS = {
    "resnet": vision("test_resnet"),
    "efficientnet": vision("test_efficientnet"),
    "convnext": vision("test_convnext", drop_path_rate=0.1),
    "nfnet": vision("test_nfnet"),
    "vit": vision("test_vit", img_size=64),
    "swin": vision(
        "swin_tiny_patch4_window7_224", img_size=64, window_size=4, embed_dim=12, depths=(2, 2)
    ),
    "mixer": vision("mixer_s32_224", img_size=64),
    "levit": vision("levit_128s", img_size=64, depth=(1, 1, 1)),
    "bert": language("bert", "MaskedLM", intermediate_size=32),
    "gpt2": language("gpt2", "CausalLM"),
    "llama": language("llama", "CausalLM", intermediate_size=32),
    "t5": language("t5", "Seq2SeqLM", d_ff=32, d_kv=8, decoder_start_token_id=0),
    "mamba": language("mamba", "CausalLM"),
    "deberta": language(
        "deberta-v2",
        "MaskedLM",
        intermediate_size=32,
        relative_attention=True,
        pos_att_type=["c2p"],
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(f"== {name}\n{check(*MODELS[name])}", flush=True)
