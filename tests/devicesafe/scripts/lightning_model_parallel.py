"""Trains a transformer block under ModelParallelStrategy, resumes it, and compares with the CPU.

Its arguments are the data-parallel and the tensor-parallel size.
"""

import sys

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

TOKENS = torch.randint(16, (8, 6), generator=torch.Generator().manual_seed(1))


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.out = nn.Embedding(16, 16), nn.RMSNorm(16), nn.Linear(16, 16)
        self.qkv = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def configure_model(self):
        plan = {
            "embed": RowwiseParallel(input_layouts=Replicate()),
            "qkv.*": ColwiseParallel(),
            "out": RowwiseParallel(),
        }
        if self.device_mesh["tensor_parallel"].size() > 1:
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)
        for layer in self.embed, self.norm, *self.qkv, self.out:
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def attend(self, x):
        heads = (layer(x).unflatten(2, (-1, 4)).transpose(1, 2) for layer in self.qkv)
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)

    def training_step(self, tokens):
        x = self.norm(self.embed(tokens[:, :-1]))
        logits = self.out(checkpoint(self.attend, x, use_reentrant=False))
        return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9, foreach=False)


if __name__ == "__main__":
    data, tensor = map(int, sys.argv[1:])
    for epochs in 1, 2:
        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=data * tensor,
            strategy=ModelParallelStrategy(data, tensor),
            max_epochs=epochs,
            barebones=True,
        )
        loader = DataLoader(TOKENS, batch_size=len(TOKENS) // data)
        trainer.fit(model := Language(), loader, ckpt_path="after1" if epochs == 2 else None)
        found = [parameter.full_tensor() for parameter in model.parameters()]
        trainer.save_checkpoint(f"after{epochs}")

    reference = Language()
    optimizer = reference.configure_optimizers()
    for _ in range(2):
        optimizer.zero_grad()
        reference.training_step(TOKENS).backward()
        optimizer.step()
    torch.testing.assert_close(found, list(reference.parameters()), check_device=False)
    sys.stdout.write(f"rank {trainer.global_rank} on {found[0].device}\n")
