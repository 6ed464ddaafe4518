"""What the keeper is asked for, to start one generation's processes on this host."""

from __future__ import annotations

from meshcoord_agent import numa
from meshcoord_agent.environment import runtime_variables, with_virtual_local_rank, worker_variables
from meshcoord_agent.logs import ERROR_FILE, WorkerLogs
from meshcoord_agent.network import interface_of
from meshcoord_agent.options import Options
from meshcoord_agent.template.channel import Message
from meshcoord_agent.template.keeper import STORE
from meshcoord_protocol.job import Assignment, devices_of_worker


class Requests:
    def __init__(
        self, options: Options, assignment: Assignment, run_id: str, socket_name: str
    ) -> None:
        self.run_name = options.join.job if options.job_is_explicit else run_id
        self._options = options
        self._assignment = assignment
        self._socket_name = socket_name
        self._interface = interface_of(assignment.address)

    def store(self) -> Message:
        there = self._assignment.rendezvous
        expected = self._options.imports_torch
        return {"child": STORE, "expected": expected, "address": there.address, "port": there.port}

    def worker(self, local_rank: int, logs: WorkerLogs) -> Message:
        options, assignment = self._options, self._assignment
        variables = {
            **worker_variables(
                assignment, local_rank, self.run_name, self._socket_name, self._interface
            ),
            **runtime_variables(options.join.spec, assignment),
            **options.inventory.variables(assignment, local_rank),
            ERROR_FILE: str(logs.error_file or ""),
        }
        if options.virtual_local_rank:
            variables = with_virtual_local_rank(variables, assignment)
        return {"child": local_rank, "variables": variables, "cpus": sorted(self._cpus(local_rank))}

    def _cpus(self, local_rank: int) -> set[int]:
        options, assignment = self._options, self._assignment
        if not options.numa_binding or not assignment.accelerators:
            return set()
        nodes = [accelerator.numa_node for accelerator in options.join.host.accelerators]
        owned = devices_of_worker(assignment.mode, local_rank, assignment.devices)
        return numa.cpus_for(
            options.numa_binding, nodes, [assignment.accelerators[d] for d in owned]
        )
