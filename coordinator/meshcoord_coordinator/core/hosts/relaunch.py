"""Whether a new agent belongs to the run that has its job's name, or to another launch."""

from __future__ import annotations

from meshcoord_coordinator.core.state import Job
from meshcoord_protocol.agent import Join
from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.job import SCRIPT_NAME_TRAIT, Host, Phase, Submission


def supersedes(job: Job, join: Join) -> bool:
    """Whether the agent begins a new run in place of this live one. Raises if it can do neither."""
    name, spec, absent = job.record.job, job.record.spec, job.contact.absent
    is_afresh = join.discards_snapshots and job.plan is not None
    is_resubmitted = _is_resubmitted(job.record.submission, join.submission)
    if _is_abandoned(job):
        is_other = job.plan is not None and _is_other_launch(job, join.host)
        return join.spec != spec or is_other or is_afresh or is_resubmitted

    if is_resubmitted or (join.submission and _are_all_leaving(job)):
        raise Unavailable(f"an earlier run of job {name} has yet to end. A new one starts then.")
    if is_afresh and len(absent) == len(job.hosts):
        raise Unavailable(f"job {name} can't start afresh yet, as it may still be running.")
    if job.plan and len(absent) == len(job.hosts) and _is_other_launch(job, join.host):
        raise Unavailable(
            f"job {name} was launched with another script or other arguments, and that launch "
            "may still be running."
        )
    if _is_at_another_script(job, join):
        raise UsageError(
            f"job {name} runs another script than this pod of its Job.\n"
            "A new pod starts from its first command. Give each meshrun a Job of its own, or "
            "have the pod skip what is done."
        )
    is_full = len(job.hosts) - len(absent) >= spec.nnodes + spec.spares
    if join.job_is_guessed and is_full and _is_other_launch(job, join.host):
        raise UsageError(
            f"job {name} already runs, with another script or other arguments, and has all its "
            f"hosts.\nGive this launch a name of its own with --job. To be a spare of that one, "
            f"give --job {name}."
        )
    if is_full and _takes_turns(join):
        raise Unavailable(
            f"another pod runs job {name}, and this one runs after it. Pods run side by side if "
            "their Job is indexed, or each has a --job of its own."
        )
    return False


def is_late(job: Job, join: Join, seconds_since_end: float) -> bool:
    """Whether the agent was meant for this run, which has ended without it.

    Raises if that can't be told, and the agent might run an elastic job again by itself.
    """
    record, spec, plan = job.record, job.record.spec, job.plan
    if _is_retry_in_vain(job, join):
        return True
    if not plan or record.phase is not Phase.SUCCEEDED or join.age is None or _takes_turns(join):
        return False
    was_there = join.host.id in job.hosts or join.host.id in plan.host_ranks
    if was_there or join.spec != spec or _is_other_launch(job, join.host):
        return False
    if join.age > seconds_since_end:
        return True

    was_expected = len(plan.slots) < spec.nnodes and len(job.hosts) < spec.nnodes
    if not was_expected or seconds_since_end > spec.join_timeout:
        return False
    ended = f"job {record.job} has just succeeded without this host"
    if join.age < spec.last_call:
        # If the whole job is being launched again, one of its earlier hosts will open the new run.
        raise Unavailable(f"{ended}, and none of its hosts has launched it again.")
    raise UsageError(f"{ended}, which came too late.\nTo run it again here, choose another --job.")


def _is_resubmitted(earlier: Submission | None, ours: Submission | None) -> bool:
    """Whether it is another Kubernetes Job of that name. Jobs of other names may share a run."""
    return bool(earlier and ours and earlier.name == ours.name and earlier != ours)


def _is_at_another_script(job: Job, join: Join) -> bool:
    """Whether a pod of the run's own Job has a script that none of the ranks runs.

    It goes by the name. A script may be mended on a shared volume, and a new pod given --resume.
    """
    record, ranked = job.record, job.plan.host_ranks if job.plan else {}
    if join.submission != record.submission or join.host.launch in record.launches:
        return False
    traits = (trait for host in ranked if host in job.hosts for trait in job.hosts[host].traits)
    names = {trait for trait in traits if trait.name == SCRIPT_NAME_TRAIT}
    return bool(names) and names.isdisjoint(join.host.traits)


def _takes_turns(join: Join) -> bool:
    """Whether it is a pod that is a whole job. Another like it has work of its own to do."""
    return bool(join.submission and join.job_is_guessed and _has_one_host(join))


def _has_one_host(join: Join) -> bool:
    return join.spec.nnodes + join.spec.spares == 1


def _are_all_leaving(job: Job) -> bool:
    """As when their Job has been deleted. It shows even where the pods aren't told its uid."""
    if len(job.contact.absent) == len(job.hosts):
        return False
    statuses = job.host_progress.statuses
    in_contact = (host for host in job.hosts if host not in job.contact.absent)
    return all(job.is_active(it) and it in statuses and statuses[it].leaving for it in in_contact)


def _is_retry_in_vain(job: Job, join: Join) -> bool:
    """Whether it is a new pod of the very Job whose run has ended for good."""
    record = job.record
    if not (join.submission and join.submission.uid and join.submission == record.submission):
        return False
    if record.phase is Phase.SUCCEEDED:
        ranked = job.plan.host_ranks if job.plan else {}
        is_final = join.host.id in ranked and len(ranked) > 1
    else:
        # One that has only lost its hosts, as when the Job is suspended, may go on from disk.
        has_failed = record.phase is Phase.FAILED and bool(job.hosts)
        # A pod that is the whole job can be tried again, as often as the Job's backoffLimit allows.
        is_final = record.is_stopping or (has_failed and not _has_one_host(join))
    # A pod may well run one command after another.
    is_new_pod = all(host.machine != join.host.machine for host in job.hosts.values())
    return is_final and is_new_pod and not _is_other_launch(job, join.host)


def _is_abandoned(job: Job) -> bool:
    """Whether no agent is left that has workers, or time in which to come back."""
    contact = job.contact
    return len(contact.absent) == len(job.hosts) and (job.plan is None or not contact.due)


def _is_other_launch(job: Job, host: Host) -> bool:
    """Whether no host of the run has had this script with these arguments."""
    if host.launch in job.record.launches:
        return False
    is_known = bool(job.record.launches or job.hosts)
    return is_known and all(host.launch != other.launch for other in job.hosts.values())
