import tempfile
from pathlib import Path

import pytest

from tests.cluster import harness


@pytest.fixture(scope="session")
def running_cluster():
    if not harness.is_possible():
        pytest.exit(f"These tests need {harness.NEEDS}.", returncode=2)
    with tempfile.TemporaryDirectory(prefix="cluster-") as folder:  # A socket's path must be short.
        cluster = harness.Cluster(Path(folder))
        try:
            cluster.start_slurm()
            yield cluster
        finally:
            cluster.close()


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.reset()
