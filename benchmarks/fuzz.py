"""Fuzz the parsers that are our own: `python -m benchmarks.fuzz [SECONDS_PER_TARGET]`. Needs `pip install atheris`.

Each target may raise only what its callers handle. An input that breaks one is printed, to be kept as a test.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Target = tuple[Callable[[bytes], None], list[bytes]]
"""What to call with each input, and inputs to start from."""
_ODD_VALUES = [None, 0, -1, 1, 2**63 - 1, -(2**63), 10**400, 1e308, "", "\x1b[2J<script>", "長" * 200, [], [0, -1], {}]


def ring(scratch: Path) -> Target:
    from hf_sentinel.recording.ring import RingWriter, frames_in

    written = [b"", b"one", b"\xf0SNT inside", b"x" * 40, b"last"]
    writer = RingWriter(scratch / "ring", 150)
    for content in written:
        writer.write(content)
    writer.close()

    def check(data: bytes) -> None:
        frames = frames_in(data)
        assert sum(map(len, frames)) <= len(data)

    return check, [(scratch / "ring").read_bytes()]


def cell(scratch: Path) -> Target:
    from hf_sentinel.data.cells import Shortened, parse_cell
    from hf_sentinel.data.ragged import Ragged
    from hf_sentinel.messages import InputError

    def check(data: bytes) -> None:
        text = data.decode(errors="replace")
        with suppress(Shortened, InputError):
            values = [parse_cell(text), parse_cell(text, decimal_comma=True), parse_cell(text, bare_list=True)]
            assert len(Ragged.from_rows(values)) == len(values)

    cells = ["[1, 2]", "[[1 2]\n [3]]", "array([1., nan], dtype=float32)", "[np.int64(1), None]", "[1 ... 9]", "1,5"]
    return check, [text.encode() for text in [*cells, "tensor([[], [1e9]], device='cuda:0')", "(True, {}, 'a')"]]


def clues(scratch: Path) -> Target:
    from hf_sentinel.supervisor.output import Clues

    def check(data: bytes) -> None:
        whole, parts = Clues(), Clues()
        whole.feed(data + b"\n")
        for part in (data[: len(data) // 2], data[len(data) // 2 :], b"\n"):
            parts.feed(part)
        assert vars(whole) == vars(parts), "what is read depends on where the pipe was cut"

    return check, [
        b"failed (exitcode: -9) local_rank: 0\r\nreturned non-zero exit status 139",
        b"died with <Signals.SIGSEGV: 11>\n[rank1]: torch.OutOfMemoryError: no",
        b"Indexing.cu:1: indexSelectLargeIndex: block: [0,0,0], thread: [0,0,0] Assertion `srcIndex < n` failed.",
    ]


def report(scratch: Path) -> Target:
    from hf_sentinel import report as parts
    from hf_sentinel.messages import InputError

    example = parts.Example(row=1, excerpt="a bad word", ids={"id": "7"}, mark=(2, 5))
    seed = parts.Report(
        findings=[parts.Finding(rule="r", severity="error", count=1, rows=[1], examples=[example], message="m")],
        skipped_rules=[parts.SkippedRule(rule="r", reason="why")],
        diagnosis=parts.Diagnosis(verdict="bad-sample", rows=[1], cause="c", evidence=["e"], stack="s"),
        splits=[parts.SplitSummary(name="train", rows=3, checked=3, column="c", histogram=[1, 0, 2], limit=2)],
        machine=[parts.Check(name="n", status="ok", detail="d")],
    ).to_json()

    def check(data: bytes) -> None:
        with suppress(InputError):
            loaded = parts.Report.from_json(data if data.startswith(b"{") else _edited(seed, data))
            assert "\x1b" not in str(loaded)
            assert "<script" not in loaded.to_html()

    return check, [seed.encode(), b"\0\1\2"]


def cache(scratch: Path) -> Target:
    import msgspec
    import xxhash

    from hf_sentinel.contract import Contract, Range
    from hf_sentinel.contract import cache as contracts

    os.environ["HF_SENTINEL_CACHE"] = str(scratch)
    entry = contracts.Entry(contract=Contract(ranges={"labels": Range(high=3, source="s")}), files={"a": "absent"})
    contracts.store("seed", entry)
    path, seed = next(scratch.rglob("seed.json")), msgspec.json.encode(entry)

    def check(data: bytes) -> None:
        if not data.startswith(b"["):  # With a right checksum, so that what lies behind it is reached too.
            content = data if data.startswith(b"{") else _edited(seed.decode(), data)
            data = b'["%s",%s]' % (xxhash.xxh3_64_hexdigest(content).encode(), content)
        path.write_bytes(data)
        contracts.load("seed")

    return check, [path.read_bytes(), seed, b"\0\1\2"]


def _edited(document: str, edits: bytes) -> bytes:
    """Changed bytes seldom leave valid JSON, so each three bytes here put an odd value in one of its places."""
    tree = json.loads(document)
    places = list(_places(tree))
    for high, low, choice in zip(edits[0::3], edits[1::3], edits[2:24:3]):
        parent, key = places[(high << 8 | low) % len(places)]
        parent[key] = _ODD_VALUES[choice % len(_ODD_VALUES)]
    return json.dumps(tree).encode()


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


TARGETS = {target.__name__: target for target in (ring, cell, clues, report, cache)}


def fuzz(name: str, seconds: str, scratch: Path) -> None:
    import atheris

    with atheris.instrument_imports(include=["hf_sentinel"]):
        check, seeds = TARGETS[name](scratch)
    (corpus := scratch / "corpus").mkdir()
    for index, seed in enumerate(seeds):
        (corpus / str(index)).write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-max_len=4096", "-rss_limit_mb=1024"]
    atheris.Setup([name, str(corpus), *limits, "-print_final_stats=1", f"-exact_artifact_path={scratch}/found"], check)
    atheris.Fuzz()


def main(seconds: str = "20") -> int:
    failed = False
    for name in TARGETS:
        # libFuzzer ends the process that it runs in, so each target has its own.
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", "benchmarks.fuzz", seconds, name, scratch]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            runs = re.search(r"number_of_executed_units: (\d+)", done.stderr)
            print(f"{name:8}{int(runs[1]) if runs else 0:>12,} executions  {'FAILED' if done.returncode else 'ok'}")
            if done.returncode:
                failed, found = True, Path(scratch, "found")
                print(done.stdout or done.stderr[-2000:], found.read_bytes() if found.exists() else "", flush=True)
    return failed


if __name__ == "__main__":
    if len(sys.argv) == 4:
        fuzz(sys.argv[2], sys.argv[1], Path(sys.argv[3]))
    else:
        sys.exit(main(*sys.argv[1:]))
