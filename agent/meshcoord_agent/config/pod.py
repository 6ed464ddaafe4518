"""What an agent learns from its Kubernetes pod, and how it tells Kubernetes of its end."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from signal import SIGKILL, SIGTERM

from meshcoord_protocol.errors import (
    EXIT_FAILED,
    EXIT_USAGE,
    Error,
    HostRefused,
    exit_code_for_signal,
)
from meshcoord_protocol.text import strip_control_characters

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_RESOLVER_FILE = Path("/etc/resolv.conf")
_TERMINATION_LOG = "/dev/termination-log"
# Of a longer message, the kubelet would keep only the end.
_MOST_BYTES = 4096
# A Job's failure policy reads these as "another pod may fare better".
_WORTH_ANOTHER_POD = (EXIT_USAGE, exit_code_for_signal(SIGKILL), exit_code_for_signal(SIGTERM))


def is_in_pod(variables: Mapping[str, str]) -> bool:
    return bool(variables.get("KUBERNETES_SERVICE_HOST"))


def is_in_job(variables: Mapping[str, str]) -> bool:
    return is_in_pod(variables) and any(map(variables.get, ("JOB_COMPLETION_INDEX", "JOB_UID")))


def find_namespace(variables: Mapping[str, str]) -> str:
    """Empty outside of a pod, and in one that has no service account and not the cluster's DNS."""
    if not is_in_pod(variables):
        return ""
    if namespace := variables.get("POD_NAMESPACE"):
        return namespace
    with contextlib.suppress(OSError):
        return _NAMESPACE_FILE.read_text().strip()
    with contextlib.suppress(OSError):
        if domain := re.search(r"^search ([^.\s]+)\.svc\.", _RESOLVER_FILE.read_text(), re.M):
            return domain[1]
    return ""


def leave_message(message: str) -> None:
    """It shows in `kubectl describe`, for as long as the pod does."""
    if is_in_pod(os.environ):
        text = strip_control_characters(message).encode(errors="replace")[:_MOST_BYTES]
        with (
            contextlib.suppress(OSError),
            open(os.open(_TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC), "wb") as log,
        ):
            log.write(text)


def exit_code_for_good(code: int) -> int:
    """The exit code for a failure that no other pod could mend."""
    return EXIT_FAILED if is_in_job(os.environ) and code in _WORTH_ANOTHER_POD else code


def end_with(error: Error) -> int:
    """Returns the exit code."""
    leave_message(str(error))
    is_ours_alone = isinstance(error, HostRefused)
    return error.exit_code if is_ours_alone else exit_code_for_good(error.exit_code)
