"""The process that runs a host's checks. It reads tasks and writes answers, as lines of JSON.

It imports the framework once, and forks for each task, as one on a broken link may never return.
"""

from __future__ import annotations

import importlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import IO, Any

from meshcoord_agent.checks import measuring
from meshcoord_protocol.limits import CHECK_ROUND_SECONDS, HEALTH_CHECK_SECONDS

Task = dict[str, Any]


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    with tempfile.TemporaryFile(buffering=0) as printed:
        for fd in (1, 2):
            os.dup2(printed.fileno(), fd)
        for line in sys.stdin:
            printed.truncate(printed.seek(0))
            answer = _answer(json.loads(line), printed)
            print(json.dumps(answer), file=answers, flush=True)
            if not answer["goes_on"]:
                break
    os.killpg(0, signal.SIGKILL)


def _answer(task: Task, printed: IO[bytes]) -> Task:
    framework: Any = None
    if task["runtime"]:
        name = "jax" if task["runtime"] == "jax" else "torch"
        try:
            framework = importlib.import_module(f"meshcoord_agent.checks.with_{name}")
        except Exception as error:
            return {"error": f"it can't import {name}: {error}", "goes_on": False}

    if not (task["matmul"] or task["peer"]):
        return _in_child(lambda: _health_check(task, printed), HEALTH_CHECK_SECONDS, printed)
    measure = measuring.matmuls if task["matmul"] else measuring.links
    return _in_child(lambda: measure(framework, task), CHECK_ROUND_SECONDS, printed)


def _health_check(task: Task, printed: IO[bytes]) -> list[Any]:
    if command := task["health_check"]:
        printed.truncate(printed.seek(0))
        if code := subprocess.run(command, shell=True, stdin=subprocess.DEVNULL).returncode:
            raise measuring.Failed(f"--health-check exited with code {code}{_last_words(printed)}")
    return []


def _in_child(work: Callable[[], list[Any]], seconds: float, printed: IO[bytes]) -> Task:
    ours, theirs = os.pipe()
    if not (pid := os.fork()):
        try:
            answer = {"error": "", "measurements": work()}
        except Exception as error:
            kind = "" if isinstance(error, measuring.Failed) else f"{type(error).__name__}: "
            answer = {"error": kind + str(error).strip().partition("\n")[0]}
        os.write(theirs, json.dumps(answer).encode() + b"\n")
        os._exit(0)

    os.close(theirs)
    with open(ours) as result:
        # Our input ends if the agent dies.
        if result not in select.select([result, sys.stdin], [], [], seconds)[0]:
            return {"error": f"its test did not finish in {seconds:g} s", "goes_on": False}
        line = result.readline()
    _, status = os.waitpid(pid, 0)
    died = f"its test died with code {os.waitstatus_to_exitcode(status)}{_last_words(printed)}"
    return (json.loads(line) if line else {"error": died}) | {"goes_on": True}


def _last_words(printed: IO[bytes]) -> str:
    end = os.fstat(printed.fileno()).st_size
    lines = os.pread(printed.fileno(), 400, max(0, end - 400)).decode(errors="replace").strip()
    return f": {lines.splitlines()[-1]}" if lines else ""
