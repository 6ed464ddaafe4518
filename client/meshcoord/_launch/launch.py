"""`launch()`: a function run on a local mesh. All of it happens in other processes."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import marshal
import os
import pickle
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from meshcoord_protocol.errors import EXIT_USAGE, UsageError, WorkerFailed
from meshcoord_protocol.job import Layout, Runtime
from meshcoord_protocol.mesh import INFERRED
from meshcoord_protocol.rules.runtime_detection import runtime_of

T = TypeVar("T")

_FLAG_VARIABLES = ("MESHCOORD_", "PET_")

# A string, so that the client imports no daemon. The caller's folder must not shadow our modules.
_AGENT = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from meshcoord_agent.launch_entry import main; main()"
)


def launch(
    fn: Callable[..., T],
    *args: Any,
    devices: int | None = None,
    mesh: str | None = None,
    runtime: str | None = None,
    mode: str | None = None,
) -> list[T]:
    """Call `fn(*args)` in every worker of a job on this machine, and return the results by rank.

    Like a script under meshrun, `fn` calls `meshcoord.init()` to get its session.

    Args:
        devices: How many to use. By default, what the mesh takes; else every accelerator.
        mesh: Axes such as "dp=2,tp=2".
        runtime: "torch", "jax" or "xla". By default, the one that `fn` names; else torch.
        mode: "per-device" or "spmd".

    Raises:
        WorkerFailed: With the rank that failed first, and its traceback.
    """
    if not callable(fn):
        raise UsageError(f"launch() takes a function, not {fn!r}.")
    if devices is not None and type(devices) is not int:
        raise UsageError(f"devices={devices!r} must be a whole number.")
    layout = Layout.parse(mode, mesh)
    if devices is None and layout.mesh and INFERRED not in layout.mesh.shape:
        devices = layout.mesh.size
    chosen = _runtime_of(fn) if runtime is None else Runtime.parse(runtime)
    settings = {
        "devices-per-host": devices,
        "mesh": layout.mesh,
        "mode": layout.mode,
        "runtime": chosen,
    }
    flags = [f"--{flag}={value}" for flag, value in settings.items() if value is not None]
    try:
        _Pickler(call := io.BytesIO()).dump((fn, args))
    except Exception as error:
        raise UsageError(
            f"the function and its arguments can't be sent to workers: {error}"
        ) from error

    with tempfile.TemporaryDirectory(prefix="meshcoord-") as scratch:
        folder = Path(scratch)
        (folder / "call").write_bytes(pickle.dumps((sys.path, call.getvalue())))
        worker = [str(Path(__file__).with_name("worker") / "main.py"), scratch]
        _run_agent([str(folder / "ending"), "--standalone", "--job=launch", *flags, *worker])
        return _collect(folder)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle may drop a function's file name, and tracebacks would then show no source.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _run_agent(arguments: list[str]) -> None:
    with subprocess.Popen(
        [sys.executable, "-c", _AGENT, str(os.getpid()), *arguments],
        env={
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_FLAG_VARIABLES)
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as agent:
        try:
            _relay(agent)
            agent.wait()
        finally:
            agent.kill()  # If we were interrupted. Its keeper then ends the workers.


def _relay(agent: subprocess.Popen[bytes]) -> None:
    """Copy the workers' output to ours. In a notebook, only sys.stdout reaches the cell."""
    with selectors.DefaultSelector() as selector:
        for pipe, stream in ((agent.stdout, sys.stdout), (agent.stderr, sys.stderr)):
            assert pipe
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
            selector.register(pipe, selectors.EVENT_READ, (stream, decoder))
        while selector.get_map():
            for key, _ in selector.select():
                stream, decoder = key.data
                if not (data := os.read(key.fd, 2**16)):
                    selector.unregister(key.fileobj)
                print(decoder.decode(data, final=not data), end="", file=stream, flush=True)


def _collect(folder: Path) -> list[Any]:
    if not (folder / "ending").exists():
        raise WorkerFailed("the agent died before the job had ended.")
    ending = json.loads((folder / "ending").read_text())
    if ending["code"] == EXIT_USAGE and ending["rank"] is None:
        raise UsageError(ending["message"].replace("--devices-per-host ", "devices="))
    if ending["code"]:
        traceback = ""
        with contextlib.suppress(OSError):
            traceback = "\n\n" + (folder / f"traceback-{ending['rank']}").read_text().rstrip()
        raise WorkerFailed(ending["message"] + traceback, ending["rank"])
    results = (folder / f"result-{rank}" for rank in range(int((folder / "world").read_text())))
    return [pickle.loads(file.read_bytes()) if file.exists() else None for file in results]


def _runtime_of(fn: Callable[..., Any]) -> Runtime:
    packages = {name.partition(".")[0] for name in _names(getattr(fn, "func", fn), set())}
    ambiguous = "the function uses both jax and torch. Say which runs it with runtime=."
    return runtime_of(packages, ambiguous) or Runtime.TORCH


def _names(fn: Any, seen: set[CodeType]) -> Iterator[str]:
    """The names that a function uses, and the modules that the values behind them come from."""
    fn = fn if hasattr(fn, "__code__") else getattr(type(fn), "__call__", None)  # noqa: B004
    codes = [fn.__code__] if hasattr(fn, "__code__") else []
    while codes:
        if (code := codes.pop()) in seen:
            continue
        seen.add(code)
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from code.co_names
        values = list(map(fn.__globals__.get, code.co_names))
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                values.append(cell.cell_contents)
        for value in values:
            is_module = isinstance(value, ModuleType)
            yield (home := str(getattr(value, "__name__" if is_module else "__module__", "")))
            if home == fn.__module__:
                yield from _names(value, seen)
