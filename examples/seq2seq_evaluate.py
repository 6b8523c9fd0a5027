"""Flan-T5, with the preflight as an `evaluate` measurement, and a `compute_metrics` that is safe from -100."""

import numpy as np
from common import QUIET, passages, small
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from hf_sentinel import PreflightMeasurement, Sentinel

NAME = "google/flan-t5-small"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = small(AutoModelForSeq2SeqLM, NAME)
dataset = passages(32).map(
    lambda row: tokenizer(row["text"], text_target=row["text"][:30]), remove_columns=["text", "label"]
)

result = PreflightMeasurement().compute(
    input_ids=dataset["input_ids"], labels=dataset["labels"], vocab_size=model.config.vocab_size
)
print("measurement:", result["ok"], result["bad_rows"])


def compute_metrics(output):
    # Trainer pads predictions as well as labels with -100.
    predicted, wanted = (
        tokenizer.batch_decode(np.where(ids != -100, ids, tokenizer.pad_token_id), skip_special_tokens=True)
        for ids in (output.predictions, output.label_ids)
    )
    return {"exact_match": np.mean([one == other for one, other in zip(predicted, wanted)])}


Seq2SeqTrainer(
    model,
    Seq2SeqTrainingArguments(
        "out/seq2seq", num_train_epochs=1, eval_strategy="epoch", predict_with_generate=True, **QUIET
    ),
    DataCollatorForSeq2Seq(tokenizer, model),
    train_dataset=dataset.select(range(24)),
    eval_dataset=dataset.select(range(24, 32)),
    compute_metrics=compute_metrics,
    callbacks=[Sentinel()],
).train()
