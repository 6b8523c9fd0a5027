import gc
import os
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from unittest import mock

import pytest
from click.testing import CliRunner

from tests.support import hosts, warm_python
from tests.support.without_fork import sitecustomize as without_fork

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
os.environ["PYTHONPATH"] = os.path.dirname(os.path.dirname(__file__))  # Child processes import the test support.
if os.environ.get(without_fork.VARIABLE):
    os.environ["PYTHONPATH"] += os.pathsep + without_fork.FOLDER
    without_fork.take_away()
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking CUDA itself would leave forked children without it.
with suppress(ImportError):  # The GPU tests do without.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Parallel workers share the folder of the process that starts them.
        cache = os.environ["HF_SENTINEL_CACHE"] = tempfile.mkdtemp(prefix="hf-sentinel-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
        # What a worker imports, and when, is part of what the stacks and the GPU tests try.
        if sys.platform == "linux" and config.option.markexpr not in ("stacks", "gpu"):
            server = warm_python.start_server(cache)
            config.add_cleanup(lambda: (server.kill(), server.wait()))
    warm_python.use_for_workers()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if cases[item.function] % sampled.kwargs["one_in"]:
                item.add_marker("slow")
            cases[item.function] += 1


def pytest_collection_finish():
    gc.freeze()  # Every Trainer collects garbage, which would walk all the objects of the libraries.


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU need not have what the other tests import."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return collection_path.name != "test_gpu.py"
    return None


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{report.head_line}: {name}: {value}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def one_probe_interpreter():
    from hf_sentinel.hosts.worker import kept_warm

    with kept_warm():
        yield


@pytest.fixture(autouse=True)
def own_environment():
    """Older versions of TrainingArguments leave their precision in it, for every later trainer to read."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def new_interpreters(monkeypatch):
    """Probe workers start as they do for a user: as new interpreters, and as children of the process that asks."""
    monkeypatch.setenv(warm_python.VARIABLE, "")
    monkeypatch.setattr("hf_sentinel.hosts.worker._idle", None)


@pytest.fixture
def only_the_worker():
    with hosts.only_the_worker():
        yield


@pytest.fixture(params=["worker", pytest.param("in place first", marks=pytest.mark.slow)])
def each_host(request):
    """Diagnose from the record alone, and then as a run does, which asks its live model first."""
    if request.param == "worker":
        request.getfixturevalue("only_the_worker")


@pytest.fixture
def cli():
    from hf_sentinel.cli import main

    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
