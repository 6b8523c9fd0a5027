"""Whole processes, timed in turns so that each meets the same machine."""

import compileall
import statistics
import subprocess
import sys
import time
from pathlib import Path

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


def medians(commands, rounds=7):
    """The first round only warms the caches."""
    times = [[seconds(command) for command in commands.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(commands, map(statistics.median, zip(*times))))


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
    return peak / 1024
