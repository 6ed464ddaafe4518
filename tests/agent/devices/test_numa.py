import os

import pytest

from meshcoord_agent.devices import numa


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("node", [{0, 1, 2, 3, 8, 9, 10, 11}] * 2 + [{4, 5, 6, 12, 13, 14}]),
        ("socket", [set(range(15)) - {7}] * 3),
        ("exclusive", [{0, 1, 8, 9}, {2, 3, 10, 11}, {4, 5, 6, 12, 13, 14}]),
        ("core-complex", [{0, 1, 8, 9}, {2, 3, 10, 11}, {4, 5, 12, 13}]),
    ],
)
def test_cpus_on_one_socket_with_two_nodes_and_a_core_that_is_not_ours(
    tmp_path, monkeypatch, mode, expected
):
    files = {"node/node0/cpulist": "0-3,8-11", "node/node1/cpulist": "4-7,12-15"}
    for cpu in range(16):
        core, pair = cpu % 8, cpu % 8 // 2 * 2
        complex_ = f"{pair}-{pair + 1},{pair + 8}-{pair + 9}"
        files |= {
            f"cpu/cpu{cpu}/topology/core_siblings_list": "0-15",
            f"cpu/cpu{cpu}/topology/thread_siblings_list": f"{core},{core + 8}",
            f"cpu/cpu{cpu}/cache/index3/shared_cpu_list": complex_,
        }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(numa, "SYSTEM", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)) - {7, 15})
    assert [numa.cpus_for(mode, [0, 0, 1], [gpu]) for gpu in range(3)] == expected
    assert numa.cpus_for(mode, [None], [0]) == set()
