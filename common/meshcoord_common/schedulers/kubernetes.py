"""Indexed Jobs and JobSets. Kubernetes sets only the index; the manifest maps in the rest."""

from __future__ import annotations

import re

from meshcoord_common.schedulers.cluster import Cluster
from meshcoord_common.schedulers.variables import Variables, number, required
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_HOSTS

_ADVICE = "Set JOB_COMPLETIONS to the Job's completions."
# What Kubernetes adds to a Job's name, for a pod that has no index.
_RANDOM_SUFFIX = re.compile("[bcdfghjklmnpqrstvwxz2456789]{5}")


def detect(variables: Variables) -> Cluster | None:
    if not variables.get("JOB_COMPLETION_INDEX"):
        return None
    pods = number(variables, "JOB_COMPLETIONS", 1)
    pod = required(variables, "JOB_COMPLETION_INDEX", 0, (pods or MAX_HOSTS) - 1)
    jobset = variables.get("JOBSET_NAME")
    jobs = (
        required(variables, "REPLICATED_JOB_REPLICAS", 1, MAX_HOSTS // (pods or 1)) if jobset else 1
    )
    job = required(variables, "JOB_INDEX", 0, jobs - 1) if jobset else 0
    if job and not pods:
        raise UsageError("JOB_COMPLETIONS is not set, but must be the number of pods in each Job.")

    hostname = variables.get("HOSTNAME", "")
    suffix = f"-{job}-{pod}" if jobset else f"-{pod}"
    if not hostname.endswith(suffix):
        if not pods:  # Its pods may have nothing to do with each other, as in a sweep.
            return Cluster("a Kubernetes Job", (), pod, advice=_ADVICE)
        raise UsageError(f"HOSTNAME is {hostname!r}, but an indexed pod's must end in {suffix}.")
    stem = hostname.removesuffix(suffix)
    stems = [f"{stem}-{number}" for number in range(jobs)] if jobset else [stem]
    subdomain = variables.get("JOB_SUBDOMAIN") or jobset or stem
    return Cluster(
        source="a Kubernetes JobSet" if jobset else "a Kubernetes Job",
        hosts=tuple(f"{each}-{number}" for each in stems for number in range(pods or 0)),
        index=job * (pods or 0) + pod,
        job=f"{stem}.{variables.get('JOBSET_RESTART_ATTEMPT', '0')}" if jobset else stem,
        first_machine=f"{stems[0]}-0.{subdomain}",
        host_id=hostname,
        advice=_ADVICE,
    )


def job_name(variables: Variables) -> str:
    """That of the Job whose pod this is. Empty if there is none."""
    name, _, suffix = variables.get("HOSTNAME", "").rpartition("-")
    is_unindexed = variables.get("JOB_UID") and _RANDOM_SUFFIX.fullmatch(suffix)
    return name if is_unindexed or suffix == variables.get("JOB_COMPLETION_INDEX") else ""
