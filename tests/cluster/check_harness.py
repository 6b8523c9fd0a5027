"""The hosts are as separate as the other tests take them to be."""


def test_slurm_runs_a_task_on_each_host_and_only_the_local_folder_differs(cluster, tmp_path):
    job = cluster.submit(f"srun sh -c 'hostname > {cluster.local}/name; touch $(hostname)'", tmp_path)
    assert job.wait() == "COMPLETED", job.output
    for node in cluster.nodes:
        assert (tmp_path / node.name).exists()
        assert node.path(cluster.local / "name").read_text() == f"{node.name}\n"
    assert not cluster.head.path(cluster.local / "name").exists()


def test_a_host_sees_and_loses_only_its_own_processes(cluster):
    here, there = (node.start("sh", "-c", "echo; exec sleep 987") for node in cluster.nodes)
    assert here.stdout.readline() and there.stdout.readline()
    assert cluster.alpha.shell("cat /proc/[0-9]*/cmdline | tr '\\0' ' '").count("987") == 1
    cluster.bravo.kill()
    assert there.wait(30) != 0
    assert here.poll() is None
