import pytest

from meshcoord_agent.processes.memory import Memory

GIB = 2**30
V1 = {"memory.limit_in_bytes": 10 * GIB, "memory.stat": f"total_inactive_file {GIB}"}
V2 = {"memory.max": 10 * GIB, "memory.high": "max", "memory.stat": f"active_file {GIB}"}


def memory(root, available=50, membership="0::/", folder="", files=()):
    host = f"MemTotal: {100 * 2**20} kB\nMemAvailable: {available * 2**20} kB\nHugePages_Free: 0"
    given = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in dict(files).items()}
    for name, text in {"proc/meminfo": host, "proc/self/cgroup": membership, **given}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return Memory(root)


def test_a_tenth_of_the_host_is_kept_free_and_starting_needs_twice_that(tmp_path):
    assert not memory(tmp_path, available=21).shortage(reserves=2)
    assert memory(tmp_path, available=19).shortage(reserves=2)
    assert not memory(tmp_path, available=11).shortage()
    assert str(memory(tmp_path, available=9).shortage()) == "the host has 9.0 of 100.0 GiB free"


@pytest.mark.parametrize(
    ("membership", "folder", "files", "usage"),
    [
        ("0::/slurm/job_1/step_0", "slurm/job_1", V2, "memory.current"),
        ("0::/", "", V2 | {"memory.max": "max", "memory.high": 10 * GIB}, "memory.current"),
        ("4:memory:/docker/abc\n0::/", "memory", V1, "memory.usage_in_bytes"),
    ],
)
def test_any_cgroup_above_us_counts_less_its_cached_files(
    tmp_path, membership, folder, files, usage
):
    def shortage(used):
        return memory(tmp_path, 50, membership, folder, files | {usage: int(used * GIB)}).shortage()

    assert not shortage(9.9)
    assert str(shortage(10.5)) == "the cgroup has 0.5 of 10.0 GiB free"


def test_a_cgroup_with_no_limit_is_never_short(tmp_path):
    files = V2 | {"memory.max": "max", "memory.current": 99 * GIB}
    assert not memory(tmp_path, files=files).shortage()


@pytest.mark.parametrize(
    ("available", "cores", "pause"), [(90, 2, 1), (18, 2, 0.5), (90, 200, 0.1), (9, 2, 0.1)]
)
def test_the_next_look_comes_before_the_cores_could_reach_the_reserve(
    tmp_path, monkeypatch, available, cores, pause
):
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    host = memory(tmp_path, available)
    assert host.look() == (host.shortage(), pause)
