"""A tiny BERT under transformers' Trainer, which evaluates and resumes. It takes a folder."""

import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)


def sentences(count, seed):
    source, rows = torch.Generator().manual_seed(seed), []
    for i in range(count):
        label = i % 2
        length = int(torch.randint(4, 12, (), generator=source))
        tokens = torch.randint(1 + 30 * label, 31 + 30 * label, (length,), generator=source)
        rows.append({"input_ids": tokens, "labels": label})
    return rows


def collate(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def accuracy(result):
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


def make_trainer(out, epochs):
    set_seed(0)
    config = BertConfig(
        vocab_size=64,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=16,
        num_labels=2,
    )
    args = TrainingArguments(
        output_dir=out,
        num_train_epochs=epochs,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=5e-3,
        lr_scheduler_type="constant",
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        logging_steps=2,
        ddp_find_unused_parameters=False,
        report_to="none",
        disable_tqdm=True,
    )
    return Trainer(
        model=BertForSequenceClassification(config),
        args=args,
        data_collator=collate,
        train_dataset=sentences(48, 0),
        eval_dataset=sentences(13, 1),
        compute_metrics=accuracy,
    )


def main(out):
    trainer = make_trainer(out, epochs=2)
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    trainer = make_trainer(out, epochs=4)  # stands for a second launch
    trainer.train(resume_from_checkpoint=True)
    trainer.save_metrics("eval", trainer.evaluate())
    predictions = trainer.predict(sentences(11, 2)).predictions
    assert len(predictions) == 11
    trainer.save_model(os.path.join(out, "final"))
    trainer.save_state()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
