"""The cluster, as a scheduler's variables or a hostfile describe it.

`meshrun` and `coordinator plan` both use it. It reads the mapping that it is given, no more.
"""

from __future__ import annotations

from meshcoord_common.schedulers import kubernetes, open_mpi, slurm, tpu, xrt
from meshcoord_common.schedulers.cluster import Cluster
from meshcoord_common.schedulers.variables import Variables

# The first that is present wins. Under Slurm, mpirun's processes inherit variables that describe
# its daemons; on GKE, the TPU variables know more than the Job's.
_SOURCES = (open_mpi, slurm, tpu, kubernetes, xrt)


def detect(variables: Variables) -> Cluster | None:
    variables = {name: value for name, value in variables.items() if value}
    return next(filter(None, (source.detect(variables) for source in _SOURCES)), None)
