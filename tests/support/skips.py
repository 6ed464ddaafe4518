"""A pytest plugin: with TESTS_STRICT_SKIPS set, as in CI, a skip that isn't listed here fails."""

import os
import sys
from pathlib import Path

import pytest

# What a container's kernel or checkout may lack, and no installation can supply.
_ANYWHERE = (
    "can't make a cgroup",
    "can't make a memory cgroup",
    "our cgroup doesn't delegate",
    "this kernel gives shared memory no huge pages",
    "this machine has no IPv6",
    "needs the kernel's headers",
    "this copy lacks the released commit",
)
_OLD_NCCL = "this torch has the old NCCL backend"
_ONLY_TORCH = (
    "jax isn't installed",
    *(f"could not import '{name}" for name in ("jax", "flax", "torchdata", "yaml", "playwright")),
)
# By the name of the environment's folder.
_ALLOWED = {
    ".venv": (_OLD_NCCL,),
    ".venv-xla": (_OLD_NCCL, *_ONLY_TORCH),
    ".venv-newest": _ONLY_TORCH,
    "gpu": ("only a GPU has this",),
}


def _judged(report):
    if report.skipped and os.environ.get("TESTS_STRICT_SKIPS") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(_ANYWHERE + _ALLOWED.get(Path(sys.prefix).name, ())):
            report.outcome = "failed"
            report.longrepr = f"It skipped, and tests/support/skips.py doesn't list why: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _judged((yield))
