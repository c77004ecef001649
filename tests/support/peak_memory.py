"""Trains networks on cuda:0, and prints each one's peak memory in bytes, as JSON.

Run it on the null driver or a real GPU, and under `devicesafe run`. Arguments select the
workloads whose names contain one of them.
"""

import gc
import itertools
import json
import os
import sys

os.environ.pop("PYTORCH_NO_CUDA_MEMORY_CACHING", None)  # without the cache, nothing is counted

import torch
from torch import nn


def mlp(width, batch):
    layers = []
    for _ in range(4):
        layers += [nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)]
    inputs = torch.randn(batch, width)
    return nn.Sequential(*layers, nn.Linear(width, 10)), inputs, torch.randint(10, (batch,))


def transformer(width, batch, length, words):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)  # with dropout
    encoder = nn.TransformerEncoder(layer, 3)
    head = [nn.Linear(width, words), nn.Flatten(0, 1)]
    tokens = torch.randint(words, (batch, length))
    return nn.Sequential(nn.Embedding(words, width), encoder, *head), tokens, tokens.flatten()


def shared(width, uses):
    layer = nn.Sequential(nn.Linear(width, width), nn.Tanh())
    return nn.Sequential(*[layer] * uses), torch.randn(4, width), torch.randint(10, (4,))


def convolutional(width, batch, side):
    layers = []
    for channels in 3, width, width, width:
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    layers[6:6] = [nn.MaxPool2d(2), nn.Dropout2d(0.1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]
    images = torch.randn(batch, 3, side, side)
    return nn.Sequential(*layers, *head), images, torch.randint(10, (batch,))


NETWORKS = {  # by what takes most of the memory
    "mlp parameters": lambda: mlp(2304, 16),
    "mlp activations": lambda: mlp(128, 81920),
    "mlp with one shared layer": lambda: shared(3584, 12),
    "transformer parameters": lambda: transformer(704, 2, 16, 2000),
    "transformer activations": lambda: transformer(64, 80, 256, 200),
    "convolutional parameters": lambda: convolutional(896, 2, 8),
    "convolutional activations": lambda: convolutional(16, 56, 128),
    "convolutional with large images": lambda: convolutional(16, 2, 640),
}
OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "sgd": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
}
PRECISIONS = {"float32": False, "autocast": True}


def peak(network, make_optimizer, autocast):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model, inputs, labels = (part.cuda() for part in network())
    optimizer = make_optimizer(model.parameters())
    for _ in range(2):  # the second step has the optimizer's state
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    torch.backends.cudnn.enabled = False  # the null driver lacks it
    peaks = {}
    for network, optimizer, precision in itertools.product(NETWORKS, OPTIMIZERS, PRECISIONS):
        name = f"{network} {optimizer} {precision}"
        if any(part in name for part in sys.argv[1:] or [""]):
            peaks[name] = peak(NETWORKS[network], OPTIMIZERS[optimizer], PRECISIONS[precision])
    print(json.dumps(peaks), flush=True)
    os._exit(0)  # autograd's thread can abort an interpreter that exits right after backward
