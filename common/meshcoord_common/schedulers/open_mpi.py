"""Open MPI, with one agent for each of its processes. It names no hosts."""

from __future__ import annotations

import re

from meshcoord_common.schedulers import slurm
from meshcoord_common.schedulers.cluster import Cluster
from meshcoord_common.schedulers.variables import Variables, number, required


def detect(variables: Variables) -> Cluster | None:
    if not (size := number(variables, "OMPI_COMM_WORLD_SIZE", 1)):
        return None
    run = variables.get("PMIX_NAMESPACE") or variables.get("OMPI_MCA_ess_base_jobid")
    is_one_machine = number(variables, "OMPI_COMM_WORLD_LOCAL_SIZE", 1, size) == size
    return Cluster(
        source="Open MPI",
        hosts=tuple(f"mpi{rank}" for rank in range(size)),
        index=required(variables, "OMPI_COMM_WORLD_RANK", 0, size - 1),
        job=f"mpi-{run}" if run else "",
        first_machine="127.0.0.1" if is_one_machine else _first_machine(variables),
        is_one_machine=is_one_machine,
        advice="Name rank 0's machine with mpirun -x MASTER_ADDR=HOST.",
    )


def _first_machine(variables: Variables) -> str:
    if allocation := variables.get("SLURM_JOB_NODELIST"):
        return slurm.node_names({"SLURM_JOB_NODELIST": allocation})[0]
    # Before version 5, this is where mpirun itself runs, and rank 0 usually does too.
    mpirun = re.search(r"tcp://([0-9.]+)", variables.get("OMPI_MCA_orte_hnp_uri", ""))
    return mpirun[1] if mpirun else ""
