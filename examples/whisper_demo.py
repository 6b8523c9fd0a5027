"""Fine-tuning Whisper on clips of which three have transcripts over 448 tokens. `make demo` runs this.

Plain Trainer dies without naming a row. The preflight names all three. With the checks off, the crash is bisected.
"""

import sys

import datasets
import numpy as np
import torch
from common import QUIET, passages, prose, small
from transformers import AutoModelForSpeechSeq2Seq, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

from hf_sentinel import Sentinel, SentinelError

NAME, OUTPUT = "openai/whisper-tiny", sys.argv[1] if len(sys.argv) > 1 else "out/whisper"
datasets.disable_progress_bars()
tokenizer = AutoTokenizer.from_pretrained(NAME)
texts = list(passages(300)["text"])
for row, start in ((41, 0), (187, 3000), (260, 6000)):
    texts[row] = prose("compound")[start : start + 2800]
dataset = passages(300).map(
    lambda _, row: {"path": f"clips/{row:04d}.wav", "labels": tokenizer(texts[row]).input_ids[1:]},
    with_indices=True,
    remove_columns=["text", "label"],
)


def collate(rows):
    """Noise stands in for the audio features."""
    features = [np.random.default_rng(len(row["labels"])).standard_normal((80, 3000), np.float32) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["labels"]) for row in rows], True, -100)
    return {"input_features": torch.tensor(np.stack(features)), "labels": labels}


def train(*callbacks):
    arguments = TrainingArguments(OUTPUT, per_device_train_batch_size=4, num_train_epochs=1, **QUIET)
    model = small(AutoModelForSpeechSeq2Seq, NAME)
    trainer = Trainer(model, arguments, collate, dataset, processing_class=tokenizer, callbacks=list(callbacks))
    trainer.remove_callback(PrinterCallback)
    try:
        trainer.train()
    except SentinelError as error:
        print(error.report, flush=True)
    except ValueError as error:
        print(
            f"\nAfter {trainer.state.global_step} steps: ValueError: {error}",
            *getattr(error, "__notes__", ()),
            sep="\n",
            flush=True,
        )


print("\n1. Plain Trainer\n", flush=True)
train()
print("\n2. callbacks=[Sentinel()]\n", flush=True)
train(Sentinel())
print("\n3. callbacks=[Sentinel(preflight=False, guard=False)]\n", flush=True)
train(Sentinel(preflight=False, guard=False))
