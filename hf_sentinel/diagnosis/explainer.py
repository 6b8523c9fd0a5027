"""Explaining one crash from its record."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate

from hf_sentinel.checking.observation import FIND_BY_CONTENT, Observation
from hf_sentinel.diagnosis import verdicts
from hf_sentinel.diagnosis.crash import Crash
from hf_sentinel.diagnosis.culprits import Culprits
from hf_sentinel.diagnosis.divergence import Curve
from hf_sentinel.diagnosis.proof import Proof
from hf_sentinel.diagnosis.prover import Prover
from hf_sentinel.diagnosis.verdicts import Conclusion, InPlace
from hf_sentinel.diagnosis.without_replay import another_attempt_passed, by_the_rules, longest_rows, recorded_rows
from hf_sentinel.messages import Remark
from hf_sentinel.recording import formats, places, trust
from hf_sentinel.report import Diagnosis, Example
from hf_sentinel.rows.row_map import RowMap
from hf_sentinel.rules.setup import ignore_index_decoded
from hf_sentinel.runners.recorded.replay import Replay, if_possible


class Explainer:
    def __init__(
        self,
        crash: Crash,
        datasets: Callable[[], Mapping[str, object]],
        *,
        seconds: float = 0,
        trust_capsule: bool = False,
        gpu: bool = False,
    ) -> None:
        """Nothing is replayed if `seconds` is zero. `gpu` allows a last replay on the device."""
        self._crash, self._record, self._datasets = crash, crash.record, datasets
        self._seconds, self._gpu, self._trust_capsule, self._trusted = seconds, gpu, trust_capsule, True
        self.evidence = list(self._record.exit.asserts if self._record.exit else ())
        self.contract = self._record.contract
        self._ran, self._reproduced, self._probes = False, False, 0

    def conclude(self, live: InPlace) -> Conclusion:
        """Return the conclusion, given what the live model has shown."""
        self.evidence += live.notes
        self.contract, self._probes = self.contract or live.contract, live.probes
        if not (live.conclusion and live.is_final):
            found = self._evident() or self._by_replay() or self._by_the_record()
            if found.verdict == "not-reproduced" and live.recurred:
                self.evidence.append("on the live model the step did fail again, so the data is not cleared")
                found = Conclusion("inconclusive")
            if found.verdict == "not-reproduced" and self._crash.known != "rank":
                found = Conclusion("inconclusive")  # Another rank's rows may be at fault.
            is_vague = found.verdict in ("inconclusive", "bad-setup") and not found.cause
            if not (live.conclusion and is_vague):
                return found
        self.evidence += live.evidence
        return live.conclusion

    def diagnosis(self, found: Conclusion, row_maps: Mapping[str, RowMap]) -> Diagnosis:
        """Return the diagnosis for a conclusion, with the trainer's row numbers."""
        crash, record, failure, batch = self._crash, self._record, self._crash.failure, found.batch
        split, unproven = (batch or record.status).split, found.verdict in ("inconclusive", "not-reproduced")
        shown = next((one for one in found.observations if one.examples), None)
        cause = Remark.of(found.cause or verdicts.CAUSES[found.verdict])
        advice = found.next or verdicts.next_step(
            found, crash, replayed=self._seconds > 60, trusted=self._trusted, probed=self._probes > 0
        )
        return Diagnosis(
            verdict=found.verdict,
            split=split,
            rows=list(found.rows),
            suspects=list(found.suspects or (crash.suspects if unproven else ())),
            step=batch.step if batch else crash.step,
            epoch=batch.epoch if batch else None,
            phase=record.status.phase,
            rank=record.meta.rank,
            cause=str(cause),
            quoted=cause.quoted,
            evidence=list(self.evidence),
            next=row_maps.get(split, RowMap()).worded(advice),
            column=shown.column if shown else None,
            position=shown.examples[0].position if shown else None,
            segment=_segment(batch, shown.examples[0]) if batch and shown else None,
            failure=failure.whole if record.meta.excerpts else str(failure),
            stack=None if crash.raised and found.rows else failure.stack or None,
            device_lost=failure.kind == "device" and found.verdict != "out-of-memory",
            checkpoint=crash.checkpoint,
            reproducer=found.reproducer,
            probes=self._probes,
        )

    def _evident(self) -> Conclusion | None:
        """Return the conclusion if it needs no replay."""
        crash = self._crash
        if crash.failure.hardware:
            self.evidence.append("CUDA says so itself, and nothing was replayed")
            return verdicts.bad_machine(crash.failure.hardware, self._record.meta.host)
        if crash.kind == "memory":
            return self._out_of_memory()
        if crash.failure.from_outside:
            self.evidence.append("no recorded rank failed by itself")
            return Conclusion("inconclusive", "the run was ended from outside, or by a rank whose record is not here")
        if verdicts.joined_uneven_batches(crash.failure):
            self.evidence.append("Accelerate refused to join them; no row is at fault")
            return Conclusion("bad-setup", verdicts.UNEVEN_BATCHES, verdicts.EACH_RANK_READS)
        if self._record.status.phase == "metrics" and crash.outside_the_step:
            self.evidence.append("every batch of the evaluation had passed")
            if ignore_index_decoded.explains(crash.failure):
                return Conclusion(
                    "bad-setup", "compute_metrics was given -100, with which Trainer pads predictions and labels"
                )
            return Conclusion("bad-setup", "compute_metrics raised; no row is at fault")
        if failed := next((batch for batch in crash.in_flight if batch.failed == "dataset"), None):
            return self._unreadable(failed, sorted(set(failed.unreadable or ())))
        if crash.outside_the_step and not crash.failure.may_be_memory:
            self.evidence.append(f"it was raised outside the step, at {crash.failure.site or 'an unknown line'}")
            return Conclusion("inconclusive")
        return None

    def _unreadable(self, failed: formats.RecordedBatch, rows: list[int]) -> Conclusion:
        if failed.file is not None and (rows or not failed.ids):
            if not rows:
                self.evidence.append("the data is a stream that reads ahead, so the file's position is not known")
            elif self._record.meta.train_rows is None:
                self.evidence.append(f"the data is a stream, so rows are positions in epoch {failed.epoch}")
            file = Remark.quoting("the file {}", failed.file) if failed.file else Remark("a file")
            advice = "fetch or save that file again, or leave its row out before it is decoded"
            return Conclusion("bad-sample", file.between("the dataset cannot decode "), advice, batch=failed, rows=rows)
        if not rows:
            self.evidence.append("the dataset raised, and it is not known for which row")
            return Conclusion("inconclusive", batch=failed)
        self.evidence.append("asked for alone they raise again, and other rows can be read")
        return Conclusion(
            "bad-sample", "the dataset raises when it is asked for the named rows", batch=failed, rows=rows
        )

    def _out_of_memory(self) -> Conclusion:
        self.evidence.append(f"the run ended with {self._crash.failure}")
        return Conclusion("out-of-memory", suspects=longest_rows(self._crash))

    def _by_replay(self) -> Conclusion | None:
        crash, deadline = self._crash, time.monotonic() + self._seconds
        if not crash.in_flight:
            self.evidence.append("no recorded batch was in the model when it ended")
        if not (capsule := self._seconds and crash.in_flight and self._capsule()):
            return None
        for on_gpu in [False, True] if self._gpu and self._record.meta.device == "cuda" else [False]:
            replay = Replay(self._record, capsule, deadline, crash.in_flight, crash.kind, gpu=on_gpu)
            with replay.worker:
                prover = Prover(crash, replay, self.evidence)
                proof = prover.prove()
                self._probes += replay.probes
                self._ran, self._reproduced = self._ran or prover.ran, self._reproduced or prover.reproduced
                if proof and proof.verdict == "not-reproduced" and self._may_be_memory():
                    return None
                if proof and proof.verdict != "inconclusive":
                    return self.accept(proof, replay)
                self.evidence += proof.evidence if proof else []
                if self.contract is None and (self._reproduced or not self._ran):
                    with if_possible():
                        self.contract = replay.contract(crash.in_flight[-1].number)
        return None

    def _may_be_memory(self) -> bool:
        return self._crash.failure.may_be_memory and not (self._record.exit and self._record.exit.asserts)

    def _by_the_record(self) -> Conclusion:
        """Conclude from the record alone, once no replay has proven anything."""
        crash, curve = self._crash, Curve(self._record, self._crash.step)
        if (self._reproduced or not self._ran) and (found := by_the_rules(crash, self.contract)):
            batch, seen = found
            self.evidence.append("the recorded batch breaks a limit of the model, which is proof without a replay")
            return self._blame(Conclusion("bad-sample"), batch, sorted({row for one in seen for row in one.rows}), seen)
        if curve.climbs and crash.kind == "non-finite":
            return self._adopt(curve.divergence([]))
        suspects = []
        if curve.exploded:
            self.evidence += curve.shown()
            suspects = sorted({*self._record.steps.get(curve.onset or 0, [[]])[0], *crash.suspects})
        if not self._seconds:
            self.evidence.append("nothing was replayed yet, since the launcher ends all ranks after a crash")
        elif self._may_be_memory() and not self._reproduced:
            self.evidence.append("a device assert can end in the same error, but no row was found to cause one")
            return self._out_of_memory()
        if not self._reproduced and (other := another_attempt_passed(crash)):
            self.evidence.append(f"{other} had the same model, seed and batch at this step, and got past it")
            return Conclusion("not-reproduced", suspects=suspects)
        return Conclusion("inconclusive", suspects=suspects)

    def _capsule(self) -> bytes | None:
        try:
            content, own = trust.opened(self._record.shared(formats.CAPSULE).read_bytes())
        except OSError:
            self.evidence.append("the model is not in the record, so nothing can be replayed")
            return None
        self._trusted = own or self._trust_capsule
        if not self._trusted:
            self.evidence.append(
                "the recorded model is not signed with your key (another user's or machine's, or damaged), "
                "so it was not loaded"
            )
        return content if self._trusted else None

    def _adopt(self, proof: Proof) -> Conclusion:
        self.evidence += proof.evidence
        return Conclusion(proof.verdict, proof.cause, proof.next)

    def accept(self, proof: Proof, replay: Replay, *, with_reproducer: bool = True) -> Conclusion:
        """Return a proof as a conclusion, with what is wrong with its rows and which other rows have that too."""
        found = self._adopt(proof)
        if with_reproducer and proof.smallest and proof.stands_alone and not proof.smallest.moment.lead:
            with if_possible():
                folder = places.for_content(self._record.path.parent, "reproducer")
                update = proof.rows if proof.verdict == "bad-update" else []
                replay.ask("hf_sentinel.diagnosis.reproducer:write", proof.smallest, folder, update)
                found = replace(found, reproducer=str(folder / "reproduce.py"))
        if not proof.rows:
            return found
        culprits = Culprits(
            self._crash, replay, proof, self._datasets().get(self._record.batches[proof.rows[0][0]].split)
        )
        with if_possible():
            self.contract = self.contract or replay.contract(culprits.batch.number)
        unsteady = culprits.are_unsteady()
        seen, unexplained = culprits.observations(self.evidence, search=not unsteady)
        if setup := next((one for one in seen if not len(one.rows)), None):
            found = replace(
                found, cause=f"the set-up is at fault, not these rows: {setup.message}", next=setup.fix or ""
            )
        found = self._blame(found, culprits.batch, culprits.numbers, seen, unexplained)
        if not unsteady:
            return found
        self.evidence.append("the numbers above are only the indices that gave this content in that step")
        seen = [one.as_unsteady() for one in found.observations]
        return replace(found, cause=seen[0].message, next=FIND_BY_CONTENT, rows=(), observations=seen)

    def _blame(
        self,
        found: Conclusion,
        batch: formats.RecordedBatch,
        rows: list[int],
        by_rules: list[Observation],
        unexplained: Observation | None = None,
    ) -> Conclusion:
        if batch.step != self._crash.step:
            self.evidence.append(f"the failure surfaced at step {self._crash.step}")
        only_cause = by_rules[0].message if len(by_rules) == 1 and by_rules[0].examples and not unexplained else ""
        seen = [*by_rules, *filter(None, [unexplained])]
        return replace(found, cause=found.cause or only_cause, batch=batch, rows=rows, observations=seen)


def _segment(batch: formats.RecordedBatch, example: Example) -> int | None:
    """Return which segment of a pack holds the example's position, or None if its row is no pack."""
    row = next((row for number, row in zip(batch.ids or (), recorded_rows(batch)) if number == example.row), None)
    if isinstance(row, dict) and "seq_lengths" in row and example.position is not None:
        return sum(end <= example.position for end in accumulate(row["seq_lengths"]))
    return None
