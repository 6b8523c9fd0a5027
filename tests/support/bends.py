"""Ways in which scripts and frameworks bend a Trainer's loading. Each leaves the run healthy.

A bend takes a `Bent` and changes it. The code that it adds checks that it meets the user's own objects, and makes the
weights depend on the calls that it gets.
"""

import functools
import itertools
from contextlib import ExitStack
from unittest import mock

import torch
import transformers as hf
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import fetch
from transformers.models.bert import modeling_bert

from tests.support import tiny

PAD = hf.DataCollatorWithPadding(tiny.tokenizer())


class Bent(ExitStack):
    """A trainer in the making. Its patches last until the `with` block ends."""

    def __init__(self, rows, **arguments):
        super().__init__()
        self.rows, self.arguments, self.mixins, self.extra = rows, arguments, [], {}
        self.loader_mixins, self.wrap_loader = [], None

    def patch(self, owner, name, value):
        self.enter_context(mock.patch.object(owner, name, value))

    def trainer(self, folder, *callbacks):
        bent = self

        class Base(hf.Trainer):
            if bent.loader_mixins or bent.wrap_loader:

                def get_train_dataloader(self):
                    kind = type("Loader", (*bent.loader_mixins, DataLoader), {})
                    workers = {"num_workers": self.args.dataloader_num_workers, "generator": torch.Generator()}
                    loader = kind(self.train_dataset, 4, shuffle=True, collate_fn=self.data_collator, **workers)
                    return bent.wrap_loader(loader) if bent.wrap_loader else loader

        kind = type("Bent", (*self.mixins, Base), {})
        return tiny.trainer(
            folder,
            tiny.bert(),
            self.rows,
            *callbacks,
            collator=PAD,
            trainer_class=kind,
            extra=self.extra,
            **self.arguments,
        )


def loader_counts_its_epochs(bent):
    class Counts:
        epochs = 0

        def _get_iterator(self):
            self.epochs += 1
            self.generator.manual_seed(self.epochs)
            return super()._get_iterator()

    bent.loader_mixins.append(Counts)


def loader_swaps_neighbours(bent):
    class Swaps:
        def __iter__(self):
            batches = iter(super().__iter__())
            while pair := list(itertools.islice(batches, 2)):
                yield from reversed(pair)

    bent.loader_mixins.insert(0, Swaps)


def loader_mends_its_batches(bent):
    class Mends:
        def __iter__(self):
            for batch in super().__iter__():
                batch["input_ids"].masked_fill_(batch["input_ids"] == 777, tiny.UNK)
                yield batch

    bent.rows[5]["input_ids"][1] = 777
    bent.loader_mixins.insert(0, Mends)


def dispatcher_in_place_of_a_loader(bent):
    class Dispatcher:
        def __init__(self, inner):
            self.base_dataloader = inner

        def __len__(self):
            return len(self.base_dataloader)

        def __iter__(self):
            assert type(self.base_dataloader).__name__ == "Loader"
            for batch in self.base_dataloader:
                yield {name: tensor.clone() for name, tensor in batch.items()}

    bent.wrap_loader = Dispatcher


def fetcher_reads_in_bins(bent):
    class Bins(fetch._BaseDatasetFetcher):
        def fetch(self, keys):
            assert self.collate_fn is PAD
            bins = [self.dataset.__getitems__(keys[start : start + 2]) for start in range(0, len(keys), 2)]
            return self.collate_fn([{name: row[name] for name in row} for rows in bins[::-1] for row in rows])

    bent.patch(fetch, "_MapDatasetFetcher", Bins)


def fetch_is_patched_to_drop_a_row(bent):
    inner = fetch._MapDatasetFetcher.fetch

    @functools.wraps(inner)
    def without_the_row(self, keys):
        batch = inner(self, [key for key in keys if key != 7] or [0] if self.dataset.num_rows > 20 else keys)
        assert isinstance(batch, hf.BatchEncoding)
        return batch

    bent.rows[7]["input_ids"][1] = 888
    bent.patch(fetch._MapDatasetFetcher, "fetch", without_the_row)


def iterator_is_patched_to_look(bent):
    for kind in (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter):

        def look(self, inner=kind._next_data):
            batch = inner(self)
            assert isinstance(batch, hf.BatchEncoding) and self._collate_fn is PAD
            return batch

        bent.patch(kind, "_next_data", look)


def methods_take_more_arguments(bent):
    class Inner:
        def get_train_dataloader(self, skip_batches=0, again=True):
            return self.get_train_dataloader(skip_batches=1, again=False) if again else super().get_train_dataloader()

        def get_batch_samples(self, epoch_iterator, num_batches, device, again=True):
            return super().get_batch_samples(epoch_iterator, num_batches, device)

        def log(self, metrics, start_time=None, again=True):
            if again:
                return self.log(metrics=metrics, start_time=start_time, again=False)
            return super().log(metrics, start_time)

        def training_step(self, model, batch, items=None, again=True):
            if again:
                return self.training_step(model=model, batch=batch, items=items, again=False)
            return super().training_step(model, batch, items)

    bent.mixins.append(Inner)


def window_is_sorted(bent):
    class Sorts:
        def get_batch_samples(self, epoch_iterator, *args):
            assert type(epoch_iterator).__module__.partition(".")[0] != "hf_sentinel"
            batches, items = super().get_batch_samples(epoch_iterator, *args)
            return sorted(batches, key=lambda batch: int(batch["input_ids"][0, 0])), items

    bent.mixins.append(Sorts)
    bent.arguments["gradient_accumulation_steps"] = 3


def metrics_are_an_object(bent):
    class Metrics:
        def __call__(self, predictions):
            return {"rows": len(predictions.label_ids)}

    class Asks:
        def prediction_step(self, *args, **kwargs):
            assert type(self.compute_metrics) is Metrics
            return super().prediction_step(*args, **kwargs)

        def evaluation_loop(self, dataloader, *args, **kwargs):
            assert type(dataloader).__module__ == "accelerate.data_loader"
            return super().evaluation_loop(dataloader, *args, **kwargs)

    bent.mixins.append(Asks)
    bent.extra |= {"compute_metrics": Metrics(), "eval_dataset": tiny.Dataset.from_list(tiny.class_rows(8))}
    bent.arguments["eval_strategy"] = "epoch"


def forward_is_patched_to_truncate(bent):
    inner = hf.BertForSequenceClassification.forward

    @functools.wraps(inner)
    def truncating(self, input_ids=None, attention_mask=None, **kwargs):
        return inner(self, input_ids[:, : tiny.POSITIONS], attention_mask[:, : tiny.POSITIONS], **kwargs)

    bent.rows[9] = tiny.overlong(bent.rows[9])
    bent.patch(hf.BertForSequenceClassification, "forward", truncating)


def loss_is_patched_in_its_module(bent):
    bent.rows[11]["labels"] = -1
    bent.patch(modeling_bert, "CrossEntropyLoss", functools.partial(torch.nn.CrossEntropyLoss, ignore_index=-1))


LOADING = [
    loader_counts_its_epochs, loader_swaps_neighbours, loader_mends_its_batches, dispatcher_in_place_of_a_loader,
    fetcher_reads_in_bins, fetch_is_patched_to_drop_a_row, iterator_is_patched_to_look, methods_take_more_arguments,
    window_is_sorted, metrics_are_an_object,
]  # fmt: skip
ALL = [*LOADING, forward_is_patched_to_truncate, loss_is_patched_in_its_module]
