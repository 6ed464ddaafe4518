"""A real Open MPI, whose "ssh" leads to network namespaces."""

import shlex
import shutil

import pytest

pytestmark = [
    pytest.mark.ecosystem,
    pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI isn't installed"),
]

REDUCES = """
    import socket, cues, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    cues.tell(total=int(total), machine=socket.gethostname())
"""


@pytest.mark.parametrize("count", [1, 2])
def test_mpirun_meshrun_needs_no_flag(network, lab, count):
    machines = [network.machine() for _ in range(count)]
    other = machines[-1]
    ssh = lab.write("remote", f'#!/bin/sh\nshift\nexec {shlex.join(other.prefix)} sh -c "$*"', True)
    mpirun = lab.start(
        *("mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", 2),
        *("--mca", "plm_rsh_agent", lab.folder / ssh, "--mca", "plm_rsh_no_tree_spawn", 1),
        *("--host", f"{machines[0].address},{other.address}"),
        *("meshrun", "--nproc-per-node", 2, lab.script(REDUCES)),
        inside=machines[0],
    )
    told = mpirun.exits(0).facts
    assert [each["total"] for each in told] == [4] * 4
    assert {each["machine"] for each in told} == {machine.namespace for machine in machines}
    assert mpirun.err.count("from Open MPI: job") == 2
