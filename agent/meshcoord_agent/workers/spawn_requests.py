"""What the keeper is asked for, to start one generation's processes on this host."""

from __future__ import annotations

from meshcoord_agent.config.options import Options
from meshcoord_agent.config.worker_environment import (
    runtime_variables,
    with_virtual_local_rank,
    without_sign_of_torchrun,
    worker_variables,
)
from meshcoord_agent.devices import numa
from meshcoord_agent.network.interfaces import gloo_variables
from meshcoord_agent.output.log_files import ERROR_FILE, WorkerLogs
from meshcoord_agent.processes.messages import StartStore, StartWorker, WorkerSettings
from meshcoord_protocol.job import Assignment, devices_of_worker


class SpawnRequests:
    def __init__(
        self, options: Options, assignment: Assignment, run_id: str, socket_name: str, ip: str
    ) -> None:
        """`ip` is the one that Gloo is to use."""
        self.run_name = options.join.job if options.job_is_explicit else run_id
        self._options = options
        self._assignment = assignment
        self._socket_name = socket_name
        self._for_gloo = gloo_variables(ip)
        self.settings = [
            self._settings_of(local_rank) for local_rank in range(len(assignment.ranks))
        ]

    def store(self) -> StartStore:
        there = self._assignment.rendezvous
        return StartStore(there.address, there.port, is_expected=self._options.imports_torch)

    def worker(self, local_rank: int, logs: WorkerLogs) -> StartWorker:
        variables, cpus = self.settings[local_rank]
        variables = variables | {ERROR_FILE: str(logs.error_file or "")}
        return StartWorker(local_rank, variables, cpus)

    def _settings_of(self, local_rank: int) -> WorkerSettings:
        options, assignment = self._options, self._assignment
        variables = {
            **worker_variables(assignment, local_rank, self.run_name, self._socket_name),
            **self._for_gloo,
            **runtime_variables(options.join.spec, assignment),
            **options.inventory.variables(assignment, local_rank),
        }
        variables = without_sign_of_torchrun(options.join.spec, assignment.mode, variables)
        if options.virtual_local_rank:
            variables = with_virtual_local_rank(variables, assignment)
        return WorkerSettings(variables, sorted(self._cpus(local_rank)))

    def _cpus(self, local_rank: int) -> set[int]:
        options, assignment = self._options, self._assignment
        if not options.numa_binding or not assignment.accelerators:
            return set()
        nodes = [accelerator.numa_node for accelerator in options.join.host.accelerators]
        owned = devices_of_worker(assignment.mode, local_rank, assignment.devices)
        return numa.cpus_for(
            options.numa_binding, nodes, [assignment.accelerators[d] for d in owned]
        )
