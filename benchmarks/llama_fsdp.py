"""Two steps of a 7B Llama under FSDP2, as for a cluster."""

import os
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = LlamaForCausalLM(LlamaConfig(use_cache=False))
if dist.get_world_size() > 1:
    for block in (*model.model.layers, model):
        fully_shard(block, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
optimizer = torch.optim.AdamW(model.cuda().parameters())
for step in range(2):
    start, tokens = time.process_time(), torch.randint(32000, (2, 2048)).cuda()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss:.3f}, {time.process_time() - start:.2f} s")
dist.destroy_process_group()
