"""Slurm: a step, as under `srun meshrun`, or else the whole allocation."""

from __future__ import annotations

import re

from meshcoord_common.schedulers.cluster import Cluster, distinct
from meshcoord_common.schedulers.hostlist import expand
from meshcoord_common.schedulers.variables import Variables, device_count, number
from meshcoord_protocol.errors import UsageError

# Steps from this number on are Slurm's own: a batch script, salloc's shell, an adopted ssh session.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def detect(variables: Variables) -> Cluster | None:
    if not (nodes := node_names(variables)):
        return None
    in_step = "SLURM_STEP_NODELIST" in variables or "SLURM_STEP_ID" in variables
    step = variables.get("SLURM_STEP_ID", "0")
    is_special = not step.isdecimal() or len(step) > 10 or int(step) >= _FIRST_SPECIAL_STEP
    size = "SLURM_STEP_NUM_NODES" if "SLURM_STEP_NODELIST" in variables else "SLURM_JOB_NUM_NODES"
    if number(variables, size, 1) not in (None, len(nodes)):
        raise UsageError(f"{size} is {variables[size]}, but Slurm's node list has {len(nodes)}.")

    tasks = _tasks_per_node(variables, len(nodes))
    hosts = distinct(node for node, count in zip(nodes, tasks, strict=True) for _ in range(count))
    node = number(variables, "SLURM_NODEID", 0, len(nodes) - 1)
    index = None
    if node is not None:
        index = sum(tasks[:node]) + (number(variables, "SLURM_LOCALID", 0, tasks[node] - 1) or 0)
    gpus = device_count(variables, "SLURM_GPUS_ON_NODE") if max(tasks) == 1 else None
    run = [variables.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
    return Cluster(
        source="Slurm",
        hosts=hosts,
        index=index,
        job="slurm-" + ".".join(run),
        first_machine=nodes[0],
        devices=(gpus,) * len(hosts) if gpus else (),
        topology=topology(variables),
        machine="" if node is None else nodes[node],
        is_one_machine=len(nodes) == 1,
        runs_everywhere=in_step and not is_special,
        advice="Set SLURM_NODEID.",
    )


def node_names(variables: Variables) -> list[str]:
    for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"):
        if variables.get(name):
            return expand(variables[name], name)
    return []


def topology(variables: Variables) -> str:
    """The switches or block above this node. A node's name may itself have dots."""
    address = variables.get("SLURM_TOPOLOGY_ADDR", "")
    pattern = variables.get("SLURM_TOPOLOGY_ADDR_PATTERN")
    levels = (pattern or address).count(".")
    if address.count(".") < levels:
        raise UsageError(f"SLURM_TOPOLOGY_ADDR is {address!r}, but must have the form {pattern}.")
    return "/".join(part or "-" for part in address.split(".", levels)[:-1])


def _tasks_per_node(variables: Variables, nodes: int) -> list[int]:
    if not (text := variables.get("SLURM_STEP_TASKS_PER_NODE")):
        return [1] * nodes
    runs = [
        re.fullmatch(r"([1-9][0-9]{0,2})(?:\(x([0-9]{1,5})\))?", run) for run in text.split(",")
    ]
    tasks = [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
    if not all(runs) or len(tasks) != nodes:
        raise UsageError(
            f"SLURM_STEP_TASKS_PER_NODE is {text!r}, but must cover {nodes} nodes, like 2(x3),1."
        )
    return tasks
