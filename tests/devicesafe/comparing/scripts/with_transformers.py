"""A correct Trainer script with dropout, accumulation, padding to each batch, and checkpoints."""

import sys

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_utils import get_last_checkpoint

OUT, ON = sys.argv[1], set(sys.argv[2:])


def texts(count):
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(11 if "one_length" in ON else 3, 12, (count,), generator=generator)
    return [{"input_ids": torch.randint(2, 32, (n,), generator=generator)} for n in lengths]


def collate(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    if "masks_tokens" in ON:
        tokens = tokens.masked_fill((torch.rand(tokens.shape) < 0.2) & (tokens > 0), 1)
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": labels}


class SeedEachRank(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **others):
        torch.manual_seed(args.seed + args.process_index)


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        inner = model if "reads_wrapper" in ON else getattr(model, "module", model)
        assert inner.config.vocab_size == 32  # reads_wrapper
        return super().compute_loss(model, inputs, *args, **kwargs)


torch.manual_seed(0)
sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
if "lora" in ON:
    net.enable_input_require_grads()
    net.gradient_checkpointing_enable({"use_reentrant": "reentrant" in ON})  # reentrant
    net = get_peft_model(net, LoraConfig(r=2, task_type="CAUSAL_LM", lora_dropout=0.1))
arguments = transformers.TrainingArguments(
    OUT,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_train_epochs=3,
    learning_rate=0.01,
    warmup_steps=2,
    logging_steps=2,
    save_steps=4,
    save_total_limit=1,
    average_tokens_across_devices="own_tokens" not in ON,
    bf16=True,
    report_to=[],
)
callbacks = [SeedEachRank()] if "own_seed" in ON else []
trainer = Weighted(net, arguments, collate, texts(48), callbacks=callbacks)  # same_seed
trainer.train(get_last_checkpoint(OUT))  # own_tokens
torch.distributed.destroy_process_group()
