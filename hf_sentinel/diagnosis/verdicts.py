"""Each verdict in words: its cause, and what to do next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hf_sentinel.checking.observation import Observation
from hf_sentinel.contract import Contract
from hf_sentinel.diagnosis.crash import Crash
from hf_sentinel.failure import Failure
from hf_sentinel.frameworks import current_terms
from hf_sentinel.recording.folder import RunFolder
from hf_sentinel.recording.formats import RecordedBatch
from hf_sentinel.report.data import Verdict
from hf_sentinel.report.fixes import Fix, Setting, option, resume_from, worded
from hf_sentinel.report.text import shell_word
from hf_sentinel.rules.setup import ignore_index_decoded

CAUSES: dict[Verdict, str] = {
    "bad-sample": "the step fails on the content of the named rows",
    "bad-combination": "these rows fail only when they share a batch, which often points at the set-up",
    "bad-update": "the failing batch is innocent: training on the named rows broke the weights",
    "bad-setup": "the step fails whatever the rows: the model, its settings or the environment is at fault",
    "out-of-memory": "memory ran out; the longest rows are suspects, not culprits",
    "not-reproduced": "the same step passes, so the data is not to blame; look at the machine",
    "inconclusive": "no cause was proven",
}
UNEVEN_BATCHES = (
    "with dispatch_batches, the default for a stream, one rank reads the batches of all and joins them, "
    "but each is padded to its own width"
)
EACH_RANK_READS = Setting("accelerator_config", {"dispatch_batches": False})
_NATIVE = ("device", "signal", "killed", "hang", "peer", "non-finite")
_COPY_TEST = "hf-sentinel doctor  # its GPU-to-GPU copy test: a corrupt copy asserts on clean data\n"


@dataclass(frozen=True)
class Conclusion:
    """What was established about a crash. An empty cause or next step stands for the verdict's usual words."""

    verdict: Verdict
    cause: str = ""
    next: Fix | str = ""
    suspects: Sequence[int] = ()
    batch: RecordedBatch | None = None
    """This batch holds the blamed `rows`."""
    rows: Sequence[int] = ()
    observations: Sequence[Observation] = ()
    reproducer: str | None = None


@dataclass
class InPlace:
    """What one rank has learnt by replaying its step on the live model."""

    recurred: bool | None = None
    """Whether the step failed again in the same way, or None if that is not known."""
    conclusion: Conclusion | None = None
    is_final: bool = False
    """A conclusion that is not final holds only if the worker, which has earlier weights, finds no better one."""
    evidence: list[str] = field(default_factory=list)
    """The evidence for the conclusion."""
    notes: list[str] = field(default_factory=list)
    """Evidence that holds under any conclusion."""
    contract: Contract | None = None
    probes: int = 0


def bad_machine(part: str, host: str) -> Conclusion:
    where = f"the memory of a GPU in {host}" if part == "ECC" else f"a link of a GPU in {host}"
    advice = f"hf-sentinel doctor  # on {host}\nthen resume on other machines, as with sbatch --exclude={host}"
    return Conclusion("bad-machine", f"{where} had an uncorrectable {part} error; no row is at fault", advice)


def after_bad_rows(output_dir: object, checkpoint: str | None) -> str:
    return f"hf-sentinel show {shell_word(output_dir)}\nthen {_without_the_rows(checkpoint)}"


def skipping() -> str:
    """Return how this run's user has bad rows skipped."""
    return option("on_bad_row", "skip") if current_terms() else 'Sentinel(on_bad_row="skip")'


def _without_the_rows(checkpoint: str | None) -> str:
    if not checkpoint:
        return f"mend or drop the rows and start again, or train with {skipping()}"
    how = f" {skipping()}, trainer.train(resume_from_checkpoint={checkpoint!r})"
    if current_terms():
        how = f"\nexport {skipping()}\n{worded(resume_from(checkpoint))}"
    return (
        f"resume on the unchanged dataset:{how}\n"
        "(dropping a row reshuffles the epoch, so a resumed run would repeat some rows and miss others)"
    )


def machine_is_suspect(found: Conclusion, crash: Crash, *, passed_again: bool = False) -> bool:
    """Tell whether to check the machine. A Python exception that follows the rows or settings is not its fault."""
    if crash.known == "nothing":
        return False
    if found.verdict == "bad-setup":
        return crash.kind in ("signal", "killed", "hang") and not found.cause
    unexplained = found.verdict == "inconclusive" and not crash.outside_the_step
    return found.verdict in ("not-reproduced", "out-of-memory", "bad-machine") or (
        unexplained and (passed_again or crash.kind in _NATIVE)
    )


def next_step(found: Conclusion, crash: Crash, *, replayed: bool, trusted: bool, probed: bool) -> Fix | str:
    """Return what to do next. `replayed` means that a long replay was allowed, and `probed` that any trial ran."""
    output_dir = RunFolder(crash.record.path.parents[1]).output_dir
    meta, folder = crash.record.meta, shell_word(output_dir)
    copy_test = _COPY_TEST if crash.kind == "device" and (meta.ranks > 1 or meta.devices > 1) else ""
    if found.verdict == "bad-sample" and any(batch.failed == "dataset" for batch in crash.in_flight):
        return _without_the_rows(crash.checkpoint)  # A row that cannot be read cannot be shown.
    if found.verdict in ("bad-sample", "bad-update"):
        return after_bad_rows(output_dir, None if found.verdict == "bad-update" else crash.checkpoint)
    if found.verdict == "bad-combination":
        return "check the collator, the pad token and the config; dropping these rows may not be enough"
    if found.verdict == "out-of-memory":
        return (
            "lower the batch size or the length limit, raise gradient accumulation, or turn on gradient checkpointing"
        )
    if crash.record.status.phase == "metrics":
        is_known = ignore_index_decoded.explains(crash.failure)
        return ignore_index_decoded.FIX if is_known else "mend compute_metrics; see the stack"
    if found.verdict == "bad-setup":
        if crash.kind == "non-finite":
            return "check the loss, the precision and the loaded weights: the gradients are not finite on any rows"
        if machine_is_suspect(found, crash):
            return "hf-sentinel doctor  # native code that crashes on any rows points at the libraries"
        return f"read the error: {crash.failure.site or 'the model'} raises it on any rows, so mend what it is given"
    if found.verdict == "not-reproduced":
        return (
            copy_test or "hf-sentinel doctor\n"
        ) + "hf-sentinel run --restarts 3 -- COMMAND  # to ride it out; --repeat N to measure it"
    if crash.failure.from_outside:
        return "look at the scheduler's or launcher's log; hf-sentinel run --restarts 3 -- COMMAND resumes by itself"
    if crash.outside_the_step:
        return "read the traceback: it was raised outside the model's step"
    if any(batch.failed for batch in crash.in_flight) and crash.raised and trusted and probed:
        return "read the traceback: the collator raised in the run, and no set of rows explains that"
    if not trusted:
        return (
            f"hf-sentinel diagnose {folder} --trust  # only if you trust whoever wrote this folder: it runs their code"
        )
    return copy_test + (f"hf-sentinel diagnose {folder} --rerun" if replayed else f"hf-sentinel diagnose {folder}")


def joined_uneven_batches(failure: Failure) -> bool:
    """Tell whether Accelerate refused to join the batches of a stream. Only its message says so."""
    return "batches of different size" in failure.message and "_fetch_batches" in failure.site
