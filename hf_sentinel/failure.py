"""What went wrong, as plain data that can be stored and compared across processes."""

import dis
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Literal

from hf_sentinel.messages import first_line, printable

Kind = Literal[
    "index", "shape", "non-finite", "memory", "signal", "hang",
    "device",  # an assert or fault on the accelerator, whose text does not say which operation
    "killed",  # the process ended and left no trace of why
    "peer",  # this rank only waited for another one, or noticed that it had gone
    "other",
]  # fmt: skip

# The first match wins. "triggered" matters: unrelated errors carry a hint about "device-side assertions".
_PATTERNS: list[tuple[Kind, str]] = [
    ("device", r"device-side assert triggered|cudaErrorAssert|hipErrorAssert|HSA_STATUS_ERROR_EXCEPTION"),
    ("memory", r"out of memory|OutOfMemoryError|MemoryError|can't allocate memory|bad_alloc"),
    ("peer", r"Connection closed by peer|gloo[/\\]transport|remote process exited|Dist(Network|Store)Error"),
    ("peer", r"Watchdog caught collective operation timeout|NCCL communicator was aborted"),
    # An assert shows as whichever call meets the dead device next. These have other causes too.
    ("device", r"illegal memory access|unspecified launch failure|misaligned address|an illegal instruction"),
    ("device", r"Invalid access of peer GPU memory"),
    ("device", r"CUBLAS_STATUS_|CUDNN_STATUS_|unable to find an engine|NCCL [Ee]rror|nccl\w+Error"),
    ("signal", r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)"),
    ("non-finite", r"\b(nan|NaN|inf|non-finite)\b|FloatingPointError"),
    ("index", r"IndexError|out of (bounds|range)|Class values must be|Label values must be"),
    ("index", r"not in the valid range|should be between 0 and 1|Number of elements of source <"),
    ("shape", r"size|shape|length|dimension|channels|do not match"),
]
_HARDWARE = re.compile(
    r"(?i)cuda(?: driver| runtime)?(?: error| failure|\]).{0,20}uncorrectable (ECC|NVLink) error"
    r"|\bcuda_?error_?(ECC|NVLink)_?uncorrectable"
)
_FRAMES = 5
_WORD = re.compile(r"\w*[^\W\d]\w*|\d{7,}")
"""A shorter number is taken for a size or an index."""
_LONGEST_QUOTE = 4000
_ASSERT_LINE = re.compile(r"[Aa]ssertion `(.{1,400}?)[`'] failed")
_ASSERT_MEANINGS = {
    "srcSelectDimSize": "an embedding lookup: a token id, position or token type is beyond its table",
    "vectorized gather": "an embedding lookup or gather: a token id or position is beyond its table",
    "n_classes": "the loss: a label is negative or not below the number of classes",
    "idx_dim": "a gather or scatter: an overlong input, or -100 used as an index",
    "numRows": "an embedding bag: an id is beyond its table",
    "totalElements": "a masked scatter: more image placeholders than image features",
    "_val >= zero": "binary cross-entropy: a value is outside 0..1",
    "probability tensor": "sampling from NaN logits: a numeric fault, seldom a row",
    "index out of bounds": "indexing: a position or id is beyond a table, or a GPU-to-GPU copy is corrupt",
}


@dataclass(frozen=True, kw_only=True)
class Failure:
    kind: Kind
    type: str
    """The exception's class, or the signal's name."""
    message: str = ""
    site: str = ""
    """The innermost line outside torch and this package: it stands for the module and operator."""
    stack: str = ""
    text: str = ""
    """The whole message, of which `message` is the first line."""
    hardware: str = ""
    """CUDA has reported an uncorrectable error of this part: "ECC" for the memory, or "NVLink"."""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe an exception by its text and line numbers only, since printing a local could touch a dead device."""
        kinds = [kind_of(f"{type(link).__name__}: {_as_raised(link)}") for link in chain_of(error)]
        hardware = failed_hardware("\n".join(str(link) for link in chain_of(error) if isinstance(link, RuntimeError)))
        frames = traceback.extract_tb(error.__traceback__)
        foreign = [f for f in frames if not {"torch", "hf_sentinel"} & set(PurePath(f.filename).parts[-5:-1])]
        return cls(
            kind="device" if hardware or "device" in kinds else kinds[0],
            hardware=hardware,
            type=type(error).__name__,
            message=first_line(_as_raised(error)),
            text=_quoted(str(error)),
            site=f"{PurePath(foreign[-1].filename).name}:{foreign[-1].lineno} in {foreign[-1].name}" if foreign else "",
            stack="".join(traceback.format_list([*foreign[-_FRAMES:], *(f for f in frames[-1:] if f not in foreign)])),
        )

    def rewritten(self, change: Callable[[str], str]) -> "Failure":
        return replace(self, message=change(self.message), text=change(self.text))

    @property
    def from_outside(self) -> bool:
        return self.type == "SIGTERM" or self.kind == "peer"

    @property
    def may_be_memory(self) -> bool:
        """Tell whether memory may have run out. cuBLAS and cuDNN say the same then as when the device is dead."""
        return "STATUS_ALLOC_FAILED" in self.text or "STATUS_ALLOC_FAILED" in self.message

    @property
    def whole(self) -> str:
        return f"{self.type}: {self.text}" if self.text else str(self)

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


NON_FINITE_GRADIENTS = Failure(
    kind="non-finite", type="non-finite gradients", message="the update would ruin the weights"
)


def kind_of(text: str) -> Kind:
    return next((kind for kind, pattern in _PATTERNS if re.search(pattern, text)), "other")


def failed_hardware(text: str) -> str:
    """Return the part of which CUDA or NCCL report an uncorrectable error in this text, if there is one."""
    match = _HARDWARE.search(text)
    return "" if not match else "ECC" if (match[1] or match[2]).upper() == "ECC" else "NVLink"


def device_assert(line: str) -> str | None:
    """Return what a kernel's assert line on stderr means, or None for any other line."""
    match = _ASSERT_LINE.search(line) if "thread: [" in line or "Device-side" in line else None
    if not match:
        return None
    meaning = next((f" in {text}" for key, text in _ASSERT_MEANINGS.items() if key in match[1]), "")
    return f"device assert `{first_line(match[1])}`{meaning}"


def only_written_words(message: str, error: BaseException) -> str:
    """Return the message without the words that the code which raised the error has filled in, since those may be data.

    Native code has no text to compare with, but it quotes the values that it names.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return message
    written = set(_WORD.findall(" ".join(one for one in last.tb_frame.f_code.co_consts if isinstance(one, str))))
    return re.sub("…(?:\\W*…)+", "…", _WORD.sub(lambda word: word[0] if word[0] in written else "…", message))


def _as_raised(error: BaseException) -> str:
    """Return the error's message, without the traceback that a loader's worker puts before it."""
    text = str(error)
    if not re.match(r"Caught \w+ in DataLoader worker", text):
        return text
    return re.split(rf"\n[\w.]*{type(error).__name__}: ", text)[-1]


def _quoted(text: str) -> str:
    """Return the text on one line, without torch's hint at a build flag that does nothing at run time."""
    words = " ".join(word for line in text.splitlines() if "TORCH_USE_CUDA_DSA`" not in line for word in line.split())
    half = _LONGEST_QUOTE // 2
    return printable(words if len(words) <= _LONGEST_QUOTE else f"{words[:half]} … {words[-half:]}")


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
