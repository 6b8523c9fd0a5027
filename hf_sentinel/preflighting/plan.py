"""Before a scan: which columns play which part, and the contract to hold them against."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from hf_sentinel.checking import roles as columns
from hf_sentinel.checking.checker import batch_chunk, host_arrays
from hf_sentinel.checking.examples import Describer
from hf_sentinel.contract import Contract, tasks
from hf_sentinel.contract.tokens import special_tokens
from hf_sentinel.data.base import RowFields, Split
from hf_sentinel.data.ragged import Ragged
from hf_sentinel.data.vocabulary import Vocabulary
from hf_sentinel.guard.judging import Guard
from hf_sentinel.messages import InputError, listed
from hf_sentinel.preflighting.options import Options
from hf_sentinel.preflighting.scanning.media import Media
from hf_sentinel.ranks import Ranks
from hf_sentinel.rules.chunk import Chunk

if TYPE_CHECKING:
    from hf_sentinel.contract.live import LiveModel
    from hf_sentinel.loading.feed import Feed
    from hf_sentinel.preflighting.tokenizing import RawText


class ScanPlan:
    def __init__(
        self,
        sources: "Mapping[str, Split | Feed]",
        options: Options,
        *,
        name: str,
        model: "str | LiveModel | None" = None,
        ranks: Ranks | None = None,
    ) -> None:
        """`name` says what row numbers index. A split is given as a `Feed` if reading it runs the user's code."""
        self.options, self.name, self.ranks = options, name, ranks or Ranks()
        self.feeds = {key: source for key, source in sources.items() if not isinstance(source, Split)}
        # The ranks share a scan, so they must cut each split into the same pieces.
        self.looks = {key: self.ranks.first(partial(getattr, feed, "look")) for key, feed in self.feeds.items()}
        for key, feed in self.feeds.items():
            from hf_sentinel.loading.loader import LOADER_MAY_MEND  # A scan of files starts sooner without it.

            feed.doubt = feed.doubt or (LOADER_MAY_MEND if self.looks[key].outline.may_be_mended else None)
        self.splits = {
            key: source if isinstance(source, Split) else source.split(self.looks[key])
            for key, source in sources.items()
        }
        self.in_run = any(feed.adapter for feed in self.feeds.values())
        self.collates = any(feed.collates for feed in self.feeds.values())
        for split in () if self.collates else self.splits.values():
            split.survey()
        columns.check_chosen(options.columns, self.splits)
        self._model, self.live = model, None if isinstance(model, str) else model
        self._model_columns: Collection[str] = self.live.arguments if self.live else ()
        self.media = {key: self._media(key) for key in self.splits} if options.decodes_media else {}
        self.labels_are_names = False
        self.gaps: list[str] = []
        """What the way of reading the text leaves unchecked."""
        self.partly_read: list[str] = []
        self._has_classes = True
        self._raw = False  # `roles` reads this, and is needed to decide it.
        self._raw = not self.collates and self._is_raw_text()
        texts = self._raw_texts() if self._raw else {}
        self.contract, self.vocabulary = self._find_contract()
        self._model_columns = self.contract.depths
        if self.live and "train" in self.splits:
            self.contract.weights = self.ranks.first(partial(self.live.weights, self.contract))
        if self._raw:
            self._tokenize(texts)
        describer = Describer(self.vocabulary, options.id_column, self.contract.predicts_tokens)
        self.guard = Guard(options.rules, self.contract, describer, self.live.fails if self.live else None)

    def roles(self, name: str) -> columns.Roles:
        split, feed = self.splits[name], self.feeds.get(name)
        kept = (
            feed.adapter.columns(name, feed.given)
            if feed and feed.adapter and not feed.adapter.traits.tokenizes_late
            else None
        )
        stored = [column for column in split.columns if kept is None or column in kept]
        chosen = {role: column for role, column in self.options.columns.items() if role != "text"}
        loose = split.text_only or self._raw or bool(self.options.num_labels and not self.collates)
        roles = columns.roles_of(stored, chosen=chosen, extra=self._model_columns, loose=loose)
        if not self._has_classes and "labels" not in split.origins:
            roles.pop("labels", None)
        return roles | dict(split.text_roles)

    def _media(self, name: str) -> Media:
        feed = self.feeds.get(name)
        return Media.of(self.splits[name], feed.adapter.columns(name, feed.given) if feed and feed.adapter else None)

    def is_scheduled(self, name: str) -> bool:
        """Tell whether a trainer will compute a loss on this split."""
        feed = self.feeds.get(name)
        return bool(feed and feed.adapter and feed.adapter.is_scheduled(name))

    @cached_property
    def trial_batches(self) -> Sequence[RowFields]:
        """Return collated batches to measure the model with."""
        return self.looks[self._lead].first.trials if self._lead in self.looks else []

    @cached_property
    def _lead(self) -> str:
        """Return the name of the split whose columns stand for all."""
        filled = [name for name, split in self.splits.items() if split.length != 0 and (split.columns or self.collates)]
        filled.sort(key=lambda name: (self.splits[name].streamed, not self.splits[name].columns))
        if not (filled or self.in_run or any(split.streamed for split in self.splits.values())):
            causes = [look.obstacle for look in self.looks.values() if look.obstacle]
            causes += [note for split in self.splits.values() for note in split.notes]
            raise InputError(
                f"{self.name} cannot be checked: {causes[0]}" if causes else f"{self.name} is empty: it has no rows"
            )
        return next(iter(filled or self.splits))

    @cached_property
    def _first_rows(self) -> Chunk:
        split, roles = self.splits[self._lead], self.roles(self._lead)
        piece = split.peek(list(roles.values())) if roles or split.text_only else None
        if (roles or split.text_only) and piece is None and not self.in_run:
            raise InputError(f"{self.name} is empty: it has no rows")
        return columns.stored_chunk(piece, roles) if piece else Chunk({})

    def _is_raw_text(self) -> bool:
        roles = self.roles(self._lead)
        own_columns = self.live is not None and roles.keys() - {"labels"}
        if (
            self.splits[self._lead].streamed
            or own_columns
            or (columns.has_inputs(roles) and "text" not in self.options.columns)
        ):
            return False
        if (media := self.media.get(self._lead)) and media.kinds:
            others = set(self.splits[self._lead].columns) - {*media.kinds, *roles.values()}
            if not (others and (self._model or self.options.tokenizer)):
                self.gaps.append("only the files and the labels were checked")
                return False
        if not (self._model or self.options.tokenizer):
            raise InputError(
                f"{self.name} is not tokenized: it has the columns {listed(self.splits[self._lead].columns)}, and "
                "no input_ids. Give --model or --tokenizer to tokenize it on the fly, or name the column with "
                "--column input_ids=NAME."
            )
        return True

    def _raw_texts(self) -> "dict[str, RawText]":
        from hf_sentinel.preflighting.tokenizing import RawText

        texts = {name: RawText(split, self.options) for name, split in self.splits.items()}
        first, labelled = self._first_rows, texts[self._lead].has_classes
        self.labels_are_names = labelled and columns.labels_are_names(first, self.options.task)
        self._has_classes = labelled and not self.labels_are_names
        if not self._has_classes:
            first.columns.pop("labels", None)
        return texts

    def _find_contract(self) -> tuple[Contract, Vocabulary | None]:
        options, live, batches = self.options, self.live, self.trial_batches
        if self.in_run and not batches and not self.roles(self._lead):
            return Contract(), None  # The guard measures from its first batch.
        chunk = batch_chunk(host_arrays(batches[0]), True) if batches else self._first_rows
        if self._raw:
            rows = len(chunk["labels"]) if chunk.has("labels") else 1
            chunk.columns["input_ids"] = Ragged.from_array(np.full((rows, 8), 5))
        elif not columns.has_inputs(self.roles(self._lead)) and not batches and self._lead in self.media:
            chunk = Chunk(
                chunk.columns | self.media[self._lead].stand_ins(len(chunk["labels"]) if chunk.has("labels") else 1)
            )
        classes = self.splits[self._lead].classes.get(self.roles(self._lead).get("labels", ""), ())
        profile = self.options.heeded(columns.profile(chunk, len(classes) or None), self.labels_are_names)
        samples = batches or columns.single_row_batches(chunk)
        contract, vocabulary = self._by_name(profile, samples)
        if live:
            named_tokens = contract.tokens if vocabulary else None
            contract = self.ranks.first(lambda: live.contract(samples))
            contract.tokens = named_tokens or contract.tokens
        if options.tokenizer is not None and not isinstance(options.tokenizer, str):
            contract.tokens, vocabulary = special_tokens(options.tokenizer), Vocabulary.of(options.tokenizer)
        if not self._model:
            options.without_a_model(contract, profile, columns.labels_follow_inputs(chunk))
        options.override(contract, profile)
        return contract, vocabulary

    def _by_name(
        self, profile: dict[str, tasks.ColumnSample], samples: Sequence[RowFields]
    ) -> tuple[Contract, Vocabulary | None]:
        model, tokenizer = (name if isinstance(name, str) else None for name in (self._model, self.options.tokenizer))
        if not (model or tokenizer):
            return Contract(), None
        from hf_sentinel.contract.named import Request, named_contract

        request = Request(
            model=model,
            tokenizer=tokenizer,
            task=self.options.task,
            num_labels=self.options.num_labels,
            columns=profile,
            trust_remote_code=self.options.trust_remote_code,
        )
        return self.ranks.first(partial(named_contract, request, samples))

    def _tokenize(self, texts: "Mapping[str, RawText]") -> None:
        if not self.vocabulary:
            raise InputError(
                f"{self.name} is not tokenized, and the model has no tokenizer. Give one with --tokenizer."
            )
        for name, text in texts.items():
            named = self.labels_are_names and self.contract.task != "seq2seq"
            self.splits[name], gaps = text.tokenized(self.contract, self.vocabulary, named)
            self.partly_read += [name] if text.is_partly_read(self.splits[name]) else []
            self.gaps += [gap for gap in gaps if gap not in self.gaps]
