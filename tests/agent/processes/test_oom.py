import pytest

from meshcoord_agent.processes.oom import OomKills


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/slurm/job_1/step_0", "slurm/job_1/memory.events"),
        ("0::/", "memory.events"),
        ("4:cpu,memory:/docker/abc\n0::/", "memory/memory.oom_control"),
    ],
)
def test_only_a_new_kill_in_the_nearest_cgroup_counts(tmp_path, membership, file):
    counts = tmp_path / "sys/fs/cgroup" / file
    for path, text in ((tmp_path / "proc/self/cgroup", membership), (counts, "oom_kill 3\n")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    kills = OomKills(tmp_path)
    assert not kills.lately()
    counts.write_text("oom 9\noom_kill 4\n")
    assert kills.lately()
