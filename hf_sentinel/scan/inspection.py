"""The preflight: find the contract, scan each split, and keep what the real collator confirms."""

from collections.abc import Mapping
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_sentinel.contract import Contract
from hf_sentinel.contract.vocabulary import Vocabulary, special_tokens
from hf_sentinel.messages import InputError, listed
from hf_sentinel.ragged import Ragged
from hf_sentinel.ranks import Ranks
from hf_sentinel.report import Example, Finding, Report, SkippedRule
from hf_sentinel.rules.base import Chunk, Setup
from hf_sentinel.scan import columns
from hf_sentinel.scan.checker import batch_chunk, host_arrays
from hf_sentinel.scan.examples import Describer
from hf_sentinel.scan.findings import Wording, downgrade, setup_finding
from hf_sentinel.scan.guard import Guard
from hf_sentinel.scan.options import Options
from hf_sentinel.scan.scanner import scan
from hf_sentinel.scan.sources import Split
from hf_sentinel.scan.tally import EXAMPLES, Key, Tally, Totals

if TYPE_CHECKING:
    from hf_sentinel.contract.live import LiveModel
    from hf_sentinel.scan.confirmation import Confirmation
    from hf_sentinel.scan.feed import Feed


class Inspection:
    def __init__(
        self,
        splits: Mapping[str, Split],
        options: Options,
        *,
        name: str,
        model: "str | LiveModel | None" = None,
        feeds: "Mapping[str, Feed] | None" = None,
        ranks: Ranks | None = None,
    ) -> None:
        """`name` says what row numbers index. `feeds` say how each split becomes batches, where that is known."""
        self.splits, self.options, self.name = dict(splits), options, name
        self._model, self._feeds, self._ranks = model, feeds or {}, ranks or Ranks()
        self._live = None if isinstance(model, str) else model
        self._in_trainer = bool(self._live and self._live.trainer)
        columns.check_chosen(options.columns, splits)
        self.vocabulary: Vocabulary | None = None
        self._raw = not self._feeds and self._is_raw_text()
        self.contract = self._find_contract()
        if self._raw:
            self._tokenize()
        describer = Describer(self.vocabulary, options.id_column, self.contract.predicts_tokens)
        self.guard = Guard(options.rules, self.contract, describer, self._live.fails if self._live else None)

    def roles(self, name: str) -> columns.Roles:
        split, feed = self.splits[name], self._feeds.get(name)
        stored = [
            column for column in split.columns if not feed or feed.kept_columns is None or column in feed.kept_columns
        ]
        extra = self.contract.depths if "contract" in vars(self) else self._live.arguments if self._live else ()
        chosen = {role: column for role, column in self.options.columns.items() if role != "text"}
        roles = columns.roles_of(stored, chosen=chosen, extra=extra, loose=split.text_only)
        if self._raw and "labels" in roles and self._class_names:
            del roles["labels"]
        return roles

    @cached_property
    def _lead(self) -> str:
        """The split whose columns stand for all."""
        filled = [name for name, split in self.splits.items() if split.length != 0 and (split.columns or self._feeds)]
        streamed = any(split.streamed for split in self.splits.values())
        if not filled and not self._in_trainer and not streamed:
            notes = [note for split in self.splits.values() for note in split.notes]
            raise InputError(
                f"{self.name} cannot be checked: {notes[0]}" if notes else f"{self.name} is empty: it has no rows"
            )
        return next(iter(filled or self.splits))

    @cached_property
    def _first_rows(self) -> Chunk:
        split, roles = self.splits[self._lead], self.roles(self._lead)
        piece = split.peek(list(roles.values())) if roles else None
        if roles and piece is None and not self._in_trainer:
            raise InputError(f"{self.name} is empty: it has no rows")
        return columns.stored_chunk(piece, roles) if piece else Chunk({})

    _raw = False
    _class_names = False

    def _is_raw_text(self) -> bool:
        roles = self.roles(self._lead)
        own_columns = self._live is not None and roles.keys() - {"labels"}
        if (
            self.splits[self._lead].streamed
            or own_columns
            or (columns.has_inputs(roles) and "text" not in self.options.columns)
        ):
            return False
        if not (self._model or self.options.tokenizer):
            raise InputError(
                f"{self.name} is not tokenized: it has the columns {listed(self.splits[self._lead].columns)}, and "
                "no input_ids. "
                "Give --model or --tokenizer to tokenize it on the fly, or name the column with --column "
                "input_ids=NAME."
            )
        self._class_names = self._first_rows.has("labels") and len(self._first_rows["labels"].texts) > 0
        if self._class_names:
            del self._first_rows.columns["labels"]
        return True

    def _find_contract(self) -> Contract:
        options, live, feed = self.options, self._live, self._feeds.get(self._lead)
        batches = self._ranks.first(lambda: feed.trial_batches()) if feed else []
        if self._in_trainer and not batches and not self.roles(self._lead):
            return Contract()  # A stream: the guard measures from its first batch.
        chunk = batch_chunk(host_arrays(batches[0]), True) if batches else self._first_rows
        if self._raw:
            rows = len(chunk["labels"]) if chunk.has("labels") else 1
            chunk.columns["input_ids"] = Ragged.from_array(np.full((rows, 8), 5))
        split = self.splits[self._lead]
        profile = columns.profile(chunk, split.classes.get(self.roles(self._lead).get("labels", "")))
        samples = batches or (
            [] if self._in_trainer and feed and not feed.collate else columns.single_row_batches(chunk)
        )
        tokenizer = options.tokenizer
        contract = Contract()
        if isinstance(self._model, str) or isinstance(tokenizer, str):
            from hf_sentinel.contract.named import Request, named_contract

            request = Request(
                model=self._model if isinstance(self._model, str) else None,
                tokenizer=tokenizer if isinstance(tokenizer, str) else None,
                task=options.task,
                num_labels=options.num_labels,
                columns=profile,
                trust_remote_code=options.trust_remote_code,
            )
            contract, self.vocabulary = named_contract(request, samples)
        if live:
            named_tokens = contract.tokens if self.vocabulary else None
            contract = self._ranks.first(lambda: live.contract(samples))
            contract.tokens = named_tokens or contract.tokens
        if tokenizer is not None and not isinstance(tokenizer, str):
            contract.tokens, self.vocabulary = special_tokens(tokenizer), Vocabulary.of(tokenizer)
        if not self._model:
            options.without_a_model(contract, profile, columns.labels_follow_inputs(chunk))
        options.override(contract, profile)
        return contract

    def _tokenize(self) -> None:
        from hf_sentinel.scan.sources.raw_text import TokenizedSplit, text_columns

        if not self.vocabulary:
            raise InputError(
                f"{self.name} is not tokenized, and the model has no tokenizer. Give one with --tokenizer."
            )
        for name, split in self.splits.items():
            piece = split.peek(split.columns[:1]) if split.columns else None
            if piece is None:
                continue
            chosen = self.options.columns.get("text")
            label = self.roles(name).get("labels") or columns.roles_of(split.columns, chosen={}, loose=True).get(
                "labels"
            )
            records = ({k: v for k, v in piece.record(row).items() if k != label} for row in range(min(piece.size, 20)))
            sources = chosen.split("+") if chosen else max(map(text_columns, records), key=len)
            if not sources:
                raise InputError(
                    f"{self.name} has neither input_ids nor text, only {listed(split.columns)}. Use --column ROLE=NAME."
                )
            texts = {"input_ids": sources}
            if self._model and self.contract.task == "seq2seq" and len(sources) > 1 and not label:
                texts = {"input_ids": sources[:-1], "labels": sources[-1:]}
            self.splits[name] = TokenizedSplit(split, self.vocabulary, texts)

    def run(self) -> Report:
        contract, ranks = self.contract, self._ranks
        report = Report(
            dataset=self.name, model=contract.describe() if contract.model else None, notes=list(contract.notes)
        )
        for name, split in self.splits.items():
            report.notes += split.notes
            if split.streamed:
                report.notes.append(
                    f'"{name}" is a stream, and reading it would use it up; the guard checks its batches'
                )
                continue
            totals = reduce(_merged, ranks.each(partial(self._scan, name)))
            report.findings += ranks.first(partial(self._findings, name, totals))
            self._summarise(name, totals, report)
        present = {role for name in self.splits for role in self.roles(name)}
        report.skipped_rules = [SkippedRule(rule=rule, reason="it is ignored") for rule in self.options.ignore] + [
            SkippedRule(rule=rule.name, reason=reason)
            for rule in self.options.rules
            if (reason := rule.missing(present, contract))
        ]
        if self._class_names:
            report.notes.append("the labels are names, to be encoded with the text; they were not checked")
        if not self._feeds and report.findings:
            report.notes.append("rows were judged as stored; a collator that truncates or masks may mend some")
        report.findings = _without_repeats(report.findings)
        report.notes = list(dict.fromkeys(report.notes))
        if not self.options.excerpts:
            report.hide_excerpts()
        return report

    def _scan(self, name: str) -> Totals:
        roles, feed = self.roles(name), self._feeds.get(name)
        if not roles:
            return Totals()
        return scan(
            name,
            self.splits[name],
            roles,
            self.guard.checker,
            self.guard.describer,
            training=feed.training if feed else name == "train",
            seconds=self.options.scan_seconds,
            ranks=self._ranks,
        )

    def _summarise(self, name: str, totals: Totals, report: Report) -> None:
        rows, roles, column = self.splits[name].length or totals.rows, self.roles(name), totals.shape.column or ""
        length = self.contract.lengths.get(column)
        report.splits.append(
            totals.shape.summary(name, rows, totals.rows, roles.get(column), length.limit if length else None)
        )
        rest = "; the guard checks the rest" if self._in_trainer else ""
        if totals.rows < rows:
            why = "time ran out (scan_seconds)" if roles else "it has no column that the model reads as stored"
            report.notes.append(f'{totals.rows:,} of {rows:,} rows in "{name}" were scanned, as {why}{rest}')
        for heavy, checked in totals.heavy_rows.items():
            if checked < rows:
                report.notes.append(
                    f'"{heavy}" was scanned in {checked:,} of {rows:,} rows of "{name}" (scan_seconds){rest}'
                )

    def _findings(self, name: str, totals: Totals) -> list[Finding]:
        feed, roles, contract = self._feeds.get(name), self.roles(name), self.contract
        confirmation = self._confirmation(name, totals)
        setup = (
            Setup(confirmation.pairs(), feed.batch_size, feed.dropped, feed.unguarded_decode)
            if feed and confirmation
            else Setup()
        )
        advised = [(rule, rule.inspect(setup, contract)) for rule in self.options.rules]
        findings = [setup_finding(rule, advice, name) for rule, advice in advised if advice]
        wording = Wording(
            split=name, roles=roles, contract=contract, total=totals.rows, lowest_label=totals.shape.lowest_label
        )
        starts = totals.starts()
        for key, tally in totals.worth_reporting().items():
            rows, excuse = tally.rows(starts), None
            if confirmation:
                rows, excuse = confirmation.confirm(key, rows)
            elif feed:
                excuse = "the trainer builds its own loader, so only the guard can confirm it"
            if not len(rows):
                continue
            finding = wording.finding(key, tally, rows, self._examples(name, key, tally, rows, starts))
            if (
                key.rule == "label-out-of-range"
                and tally.values == {-1}
                and len(rows) == totals.rows
                and not tally.depth
            ):
                finding.fix = (
                    f'dataset = dataset.remove_columns("{finding.column}")  # it is unlabelled: predict without labels'
                )
                if not (self._in_trainer and feed and (feed.training or feed.scheduled)):
                    excuse = "every label is -1: an unlabelled split, harmless unless a loss is computed on it"
            if excuse:
                downgrade(finding, excuse)
            if key.rule == "token-out-of-vocab" and contract.tokens.pad in tally.values:
                findings = [other for other in findings if other.rule != "pad-token-out-of-vocab"]
            findings.append(finding)
        if confirmation:
            findings += confirmation.sampled_findings(findings)
        for finding in findings if feed and not feed.in_use else ():
            downgrade(finding, "no evaluation is scheduled; evaluate() would stop on it")
        return findings

    def _confirmation(self, name: str, totals: Totals) -> "Confirmation | None":
        feed = self._feeds.get(name)
        if not (feed and feed.collate):
            return None
        from hf_sentinel.scan.confirmation import Confirmation

        extremes = [row for _, row in totals.shape.extremes] if self._ranks.size == 1 else []
        return Confirmation(name, feed, self.roles(name), self.guard, extremes)

    def _examples(self, name: str, key: Key, tally: Tally, rows: np.ndarray, starts: dict[int, int]) -> list[Example]:
        examples = []
        tally.describe()
        for (piece, row), example in tally.examples:
            example.row = starts.get(piece, 0) + row
            if example.row in rows:
                examples.append(example)
        feed = self._feeds.get(name)
        if feed and not examples:  # The collator mended the first rows, but not these.
            for row in rows[:EXAMPLES].tolist():
                record = (feed.rows([row]) or [None])[0]
                examples.append(
                    self.guard.describer.fill(Example(row=row), record, key.column, self.roles(name).get(key.column))
                )
        for example in examples if feed and feed.user_rows is not None else ():
            example.source = f"row {feed.user_rows[example.row]} of your dataset"  # type: ignore[union-attr]
        return examples


def _merged(first: Totals, second: Totals) -> Totals:
    first.merge(second)
    return first


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """Errors first. A fault of the set-up is said once, not for each split."""
    ordered = sorted(findings, key=lambda finding: finding.severity != "error")
    unique: dict[Any, Finding] = {}
    for finding in ordered:
        unique.setdefault(id(finding) if finding.count else finding.rule, finding)
    return list(unique.values())
