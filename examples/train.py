"""An ordinary training script that knows nothing of hf-sentinel.

python train.py data --make-data     write a dataset with one overlong row
python train.py data                 train on it
python train.py reviews.jsonl        train on a file of texts, of which one has no class
"""

import sys

from common import QUIET, passages, prose, small
from datasets import Dataset, load_from_disk
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

NAME = "google-bert/bert-base-uncased"
tokenizer = AutoTokenizer.from_pretrained(NAME)

if "--make-data" in sys.argv:
    texts = passages(96).map(
        lambda row, index: {"text": prose("types")[:4000] if index == 57 else row["text"]}, with_indices=True
    )
    texts.map(lambda row: tokenizer(row["text"])).save_to_disk(sys.argv[1])
else:
    if sys.argv[1].endswith(".jsonl"):
        dataset = Dataset.from_json(sys.argv[1]).map(lambda row: tokenizer(row["text"]))
    else:
        dataset = load_from_disk(sys.argv[1])
    model = small(AutoModelForSequenceClassification, NAME, num_labels=3)
    arguments = TrainingArguments(
        "out/train", num_train_epochs=1, **QUIET | {"save_strategy": "steps", "save_steps": 2}
    )
    Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer).train()
