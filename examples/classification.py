"""A classifier whose labels are counted from 1: stopped before step 1, mended with the report's fix, and trained."""

from common import QUIET, passages, small
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from hf_sentinel import Sentinel, SentinelError

NAME = "google-bert/bert-base-uncased"
tokenizer = AutoTokenizer.from_pretrained(NAME)
dataset = passages(96).map(lambda row: {**tokenizer(row["text"]), "label": row["label"] + 1})


def train(dataset):
    model = small(AutoModelForSequenceClassification, NAME, num_labels=3)
    arguments = TrainingArguments("out/classification", num_train_epochs=1, **QUIET)
    Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=[Sentinel()]).train()


try:
    train(dataset)
except SentinelError as error:
    print(error.report)

train(dataset.map(lambda row: {"label": row["label"] - 1}))
