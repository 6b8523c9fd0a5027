"""Defines the files of a rank's folder. docs/reference/formats.md describes it. A change may need a new FORMAT."""

from collections.abc import Sequence
from typing import Literal

import xxhash
from msgspec import Struct, field

from hf_sentinel.failure import Failure
from hf_sentinel.frameworks.base import Launch

FORMAT = 2

REPORT, GITIGNORE = "report.json", ".gitignore"
META, ENDING, EVENTS = "meta.json", "ending.json", "checkpoints.json"
RING, STATUS, STEPS, SPARES = "ring.bin", "status.bin", "steps.bin", "spares.bin"
CAPSULE, CONTRACT, COMMAND = "capsule.bin", "contract.json", "command.bin"
FAULT, TERMINATED, STACKS = "fault.txt", "terminated.txt", "stacks.txt"
INITIAL, FINGERPRINTS = "initial.safetensors", "initial.json"
SNAPSHOT = "snapshot-{}.safetensors"
EXIT, VOCABULARY, HISTORY = "exit.json", "tokenizer.json", "history.bin"
DATASETS = "datasets.bin"
SOURCES, SLURM = "sources.bin", "slurm.txt"
PULSE, HOSTS = "pulse.json", "hosts.json"
SPIKES, SKIPS = "spikes.bin", "skips.bin"
SPIKE_BATCHES, SPIKE_WEIGHTS, SPIKE_ANSWER = "spike-{}.bin", "spike-{}.safetensors", "spike-{}.json"
KEPT_SPIKES = 5
"""This many of an attempt's spikes, the worst ones, can be replayed."""

Phase = Literal["start", "data", "forward", "backward", "optimizer", "between steps", "evaluation", "metrics", "step"]
Measure = Literal["loss", "gradient norm"]
RunState = Literal["finished", "interrupted", "stopped", "failed"]


class SlurmRun(Struct):
    job: int
    start: int
    end: int
    """The time limit is reached then. Both times are zero before Slurm 23.02, whose environment lacks them."""
    requeues: int = 0


class Meta(Struct, kw_only=True):
    format: int
    rank: int
    ranks: int
    pid: int
    host: str
    started: float
    """The start time tells the process from a later one with the same id."""
    dataset: str = ""
    device: str = "cpu"
    devices: int = 1
    first_step: int = 0
    """This many optimizer steps were done before this attempt."""
    resumed_from: str | None = None
    identity: str | None = None
    """Attempts with the same model, seed and settings have the same identity."""
    optimizer_known: bool = True
    """This is False for a plain loop, whose updates cannot be replayed."""
    train_rows: int | None = None
    oom_kills: int | None = None
    libraries: dict[str, str] = field(default_factory=dict)
    id_column: str | None = None
    excerpts: bool = True
    supervisor: str | None = None
    """This names the `hf-sentinel run` that the rank is under."""
    launch: Launch | None = None
    """This is set if a framework started the run, and says how advice is worded."""
    slurm: SlurmRun | None = None


class Command(Struct):
    """Holds the command that started the run. It is signed like the capsule, since `--rerun` runs it."""

    words: list[str]
    folder: str
    whole_job: bool = False
    """This is True if the command starts every rank, and False if it is one rank's own command line."""


class Ending(Struct, kw_only=True):
    """Says how a rank ended. It is absent while the rank runs, and if the rank died without an exception."""

    state: RunState
    time: float
    failure: Failure | None = None
    saved_when_told: bool = False
    """The rank wrote a checkpoint after it got SIGTERM."""


class Exit(Struct, kw_only=True):
    """Holds what `hf-sentinel run` saw from outside."""

    description: str = ""
    signal: str | None = None
    asserts: list[str] = field(default_factory=list)
    hung: bool = False
    """The job made no progress, and was ended for that."""
    oom_killed: bool = False
    hardware: str = ""
    """The command's stderr has told of an uncorrectable error of this part."""
    concluded: bool = False
    """The job's report is stored and its restart is prepared, so the supervisors of other ranks may go on."""


class Status(Struct, array_like=True):
    step: int
    phase: Phase
    batch: int
    """This is the number of the newest batch whose step has begun."""
    split: str = "train"
    fetching: list[int] | None = None


class Stall(Struct, kw_only=True):
    """Says where a rank has stood still."""

    seconds: float
    """It stood there for at least this long."""
    status: Status
    collectives: int | None
    """It had begun this many collectives. None means that the backend does not count them."""
    stack: str


class Pulse(Struct, kw_only=True):
    """Each rank of a job with several writes this anew every few seconds."""

    timeout: float
    """The job's collectives wait for this many seconds."""
    beats: int = 0
    status: Status | None = None
    stall: Stall | None = None
    """This is the longest stall of the current step and the one before."""


class RecordedBatch(Struct, array_like=True, tag=0):
    number: int
    step: int
    split: str
    epoch: int
    ids: list[int] | None
    """These are row numbers or, for a stream, positions in the epoch. They are None where unknown."""
    rows: bytes | None
    """These are the encoded rows before collation."""
    collated: bytes | None
    """This is the encoded batch, or None if it must be collated again."""
    exact: bool = True
    """This is False if a large or unusual value is stored as only its shape or its type."""
    failed: Literal["", "collator", "dataset"] = ""
    unreadable: list[int] | None = None
    """The dataset raises on these rows when it is asked for each alone."""
    weightless: bool = False
    file: str | None = None
    """The dataset could not decode this file. The name is empty if the file has none."""
    left_out: dict[str | int, str] | None = None
    """Each column that the collator got and `rows` lacks, since nothing read it, maps to the type of its values."""


class RecordedWindow(Struct, array_like=True, tag=1):
    """Names the batches of one optimizer step, and the state that it starts from."""

    step: int
    batches: list[int]
    rng: list[bytes | None]
    """These are the states of Python, numpy, the host and the device. None means as in the window before."""
    rates: list[float]
    previous_norm: float | None = None
    """A replay is shown to be faithful by this gradient norm of the step before."""
    previous_loss: float | None = None


class Excess(Struct, array_like=True):
    """Compares a value of one step with what was usual for the run at that time."""

    measure: Measure
    value: float
    usual: float
    threshold: float

    def height(self, value: float) -> float:
        """Scale a value so that the usual one is 0, and the threshold of a spike is 1."""
        return (value - self.usual) / (self.threshold - self.usual)


class RecordedSpike(Struct, array_like=True):
    step: int
    excesses: list[Excess]
    rows: list[int]
    """These are the rows of all ranks."""
    source_rows: list[int] | None
    skipped: bool

    @property
    def height(self) -> float:
        return max(excess.height(excess.value) for excess in self.excesses)


class Skipped(Struct, array_like=True):
    """Says what was left out of one training step."""

    step: int
    rows: list[int]
    """These are the user's row numbers, where those are known."""
    reason: str
    update: bool
    """The step's whole update was dropped."""


def summary(batches: Sequence[RecordedBatch]) -> tuple[list[int], list[int], int]:
    """Return the numbers of a step's batches, the ids of their rows, and a checksum of their content."""
    numbers, ids, digest = [], [], 0
    for batch in batches:
        numbers.append(batch.number)
        ids += batch.ids or []
        digest = xxhash.xxh3_64_intdigest(batch.rows or batch.collated or b"", digest)
    return numbers, ids, digest
