"""Whole processes, timed in turns so that each meets the same machine."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import hf_sentinel

# An installed package has its bytecode, as the peers do. An editable one may not.
compileall.compile_dir(Path(hf_sentinel.__file__).parent, quiet=1)
SENTINEL = [sys.executable, "-m", "hf_sentinel"]


def python(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def seconds(command):
    started = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode > 1 or "Traceback" in result.stderr:
        raise RuntimeError(result.stderr)
    return time.perf_counter() - started


class Times(NamedTuple):
    wall: float
    processor: float

    def beside(self, peer, name):
        return (
            f"{self.wall:.2f} s, {self.wall / peer.wall:.2f}x {name} ({peer.wall:.2f} s); "
            f"in processor time {self.processor / peer.processor:.2f}x ({peer.processor:.2f} s)"
        )


def times_of(command):
    before = sum(os.times()[2:4])
    return Times(seconds(command), sum(os.times()[2:4]) - before)


def median_of(times):
    return Times(*map(statistics.median, zip(*times)))


def in_turns(commands, rounds):
    """The median times of each command. The first round only warms the caches."""
    times = [[times_of(command) for command in commands.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(commands, map(median_of, zip(*times))))


def medians(commands, rounds=7):
    return {name: times.wall for name, times in in_turns(commands, rounds).items()}


def peak_megabytes(command, field="RssAnon"):
    """The largest process of the family. RssAnon is private memory, which leaves mapped files out."""
    process, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        try:
            for member in (process, *process.children(recursive=True)):
                with open(f"/proc/{member.pid}/status") as status:
                    peak = max(peak, *(int(line.split()[1]) for line in status if line.startswith(field)), 0)
        except (OSError, psutil.Error):
            pass
        time.sleep(0.01)
    if process.returncode not in (0, 1):
        raise RuntimeError(f"{command} ended with {process.returncode}")
    return peak / 1024
