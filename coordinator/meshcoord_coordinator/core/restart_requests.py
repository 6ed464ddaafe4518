"""Whether a job can take a request, such as one to restart in another mode or mesh."""

from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.placement.plan import explain_misfit
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Layout
from meshcoord_protocol.rules.compatibility import check_mode


def check_alive(job: Job) -> None:
    record = job.record
    if record.outcome:
        raise UsageError(
            f"job {record.job} has already {record.phase}. Start it again with meshrun."
        )


def changed_layout(job: Job, asked: Layout) -> Layout:
    """The job's layout with these changes. Raises UsageError if it couldn't run that way."""
    record = job.record
    if record.is_stopping:
        raise UsageError(f"job {record.job} is being stopped. Start it again with meshrun.")
    if job.plan is None:
        raise UsageError(f"job {record.job} hasn't started yet, so it can't be restarted.")
    if asked.mode:
        check_mode(record.spec, asked.mode, job.plan.mesh.size, job.facts.not_per_device)
    if asked.mesh and not asked.mesh.fits(job.plan.mesh.size):
        misfit = explain_misfit(asked.mesh, [slot.devices for slot in job.plan.slots])
        raise UsageError(misfit.splitlines()[0])
    return Layout(asked.mode or record.layout.mode, asked.mesh or record.layout.mesh)
