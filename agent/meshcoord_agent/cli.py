"""The `meshrun` command. It starts the template before it imports gRPC, so that the two overlap."""

from __future__ import annotations

import contextlib
import getpass
import os
import secrets
import signal
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from meshcoord_protocol import commandline
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import Join
from meshcoord_protocol.commandline import format_error, option, seconds, token_options
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Host, JobSpec, Mode, Outcome, Phase, Runtime
from meshcoord_protocol.limits import MAX_NAME_LENGTH
from meshcoord_protocol.mesh import DEFAULT_MESH, Mesh

if TYPE_CHECKING:
    from meshcoord_agent.command import Command
    from meshcoord_agent.options import Options
    from meshcoord_agent.preloading import Preload


@click.command(
    context_settings={
        "allow_interspersed_args": False,
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        # torchrun takes --nproc_per_node too.
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    }
)
@option("--coordinator", metavar="HOST:PORT", help="The coordinator to join.  [default: embed one]")
@option(
    "--job", metavar="NAME", help="Agents that give one name form a job.  [default: USER-SCRIPT]"
)
@option("--nnodes", default=1, metavar="N", help="How many hosts the job needs.")
@option(
    "--devices-per-host",
    "--nproc-per-node",
    "devices",
    default=1,
    metavar="N",
    help="How many devices, and so workers, this host brings.",
)
@option(
    "--mesh", metavar="AXES", help="Such as dp=-1,tp=4, where -1 is inferred.  [default: dp=-1]"
)
@option(
    "--runtime",
    type=click.Choice([r.value for r in Runtime]),
    default=Runtime.TORCH.value,
    help="The framework.",
)
@option(
    "--mode",
    type=click.Choice([m.value for m in Mode]),
    default=Mode.PER_DEVICE.value,
    help="How devices map to workers.",
)
@option("--host-id", metavar="NAME", help="This host's name in the job.  [default: the hostname]")
@option(
    "--topology", default="", metavar="ZONE/RACK", help="Where it is. Neighbours get near ranks."
)
@option("--max-restarts", default=0, metavar="N", help="How many worker failures the job survives.")
@option(
    "--join-timeout",
    type=seconds,
    default=600,
    help="How long to wait for the coordinator, or hosts.",
)
@option(
    "--shutdown-timeout", type=seconds, default=30, help="How long signalled workers have to exit."
)
@option(
    "--preload", default="", metavar="MODULE,...", help="More libraries to import once per host."
)
@option("--no-warm", is_flag=True, help="Start each worker as a new Python process.")
@option("--module", "-m", is_flag=True, help="SCRIPT is a module, as with python -m.")
@option("--no-python", is_flag=True, help="SCRIPT is a program, such as a shell wrapper.")
@token_options
@click.version_option(package_name="meshcoord")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def meshrun(**flags: Any) -> int:
    """Run SCRIPT on this host's devices, as part of a job. What follows SCRIPT is the script's.

    \b
    Examples:
      meshrun --nproc-per-node 4 train.py
      meshrun --coordinator node1:29400 --job gpt --nnodes 2 \\
              --nproc-per-node 8 --mesh dp=-1,tp=4 train.py --lr 3e-4
    """
    from meshcoord_agent.environment import common_environment
    from meshcoord_agent.options import Options
    from meshcoord_agent.preloading import FRAMEWORK, plan_preloads

    extra = [name for name in map(str.strip, flags["preload"].split(",")) if name]
    for one, other in (("preload", "no_warm"), ("preload", "no_python"), ("module", "no_python")):
        if flags[one] and flags[other]:
            raise UsageError(f"--{one} and --{other.replace('_', '-')} can't be used together.")
    command = _command(flags)
    join = _join(flags, command)
    environment = common_environment(join.spec, join.host.devices)
    preloads = plan_preloads(command, environment, extra)
    options = Options(
        command=command,
        join=join,
        coordinator=None if flags["coordinator"] is None else Address.parse(flags["coordinator"]),
        job_is_explicit=flags["job"] is not None,
        mesh_is_explicit=flags["mesh"] is not None,
        imports_torch=any(preload.module == FRAMEWORK for preload in preloads),
        shutdown_timeout=flags["shutdown_timeout"],
        token_file=flags["token_file"],
        insecure=flags["insecure"],
    )
    outcome = _run(options, environment, [] if flags["no_warm"] else preloads)
    if outcome.phase is Phase.FAILED:
        click.echo(format_error(f"job {join.job} failed: {outcome.message}"), err=True)
    elif outcome.phase is Phase.STOPPED:
        click.echo(f"meshrun: leaving job {join.job}: {outcome.message}", err=True)
    return outcome.exit_code


def _command(flags: dict[str, Any]) -> Command:
    from meshcoord_agent import command

    kind = (
        command.module
        if flags["module"]
        else command.program
        if flags["no_python"]
        else command.script
    )
    return kind(flags["script"], flags["args"])


def _join(flags: dict[str, Any], command: Command) -> Join:
    spec = JobSpec(
        nnodes=flags["nnodes"],
        mesh=DEFAULT_MESH if flags["mesh"] is None else Mesh.parse(flags["mesh"]),
        runtime=Runtime(flags["runtime"]),
        mode=Mode(flags["mode"]),
        max_restarts=flags["max_restarts"],
        join_timeout=flags["join_timeout"],
    )
    explicit = flags["host_id"] is not None
    host_id = flags["host_id"] if explicit else socket.gethostname()
    host = Host(host_id, secrets.token_hex(8), flags["devices"], topology=flags["topology"])
    job = f"{_user()}-{command.name}"[:MAX_NAME_LENGTH] if flags["job"] is None else flags["job"]
    return Join(job, spec, host, id_is_explicit=explicit)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a uid that has no name.
        return str(os.getuid())


def _run(options: Options, environment: dict[str, str], preloads: Sequence[Preload]) -> Outcome:
    from meshcoord_agent.console import Console
    from meshcoord_agent.launcher import Launcher

    with (
        contextlib.closing(Console()) as console,
        contextlib.closing(
            Launcher(options.command.argv, environment, preloads, console)
        ) as launcher,
    ):
        commandline.silence_grpc()
        import asyncio

        from meshcoord_agent import daemon

        return asyncio.run(daemon.serve(options, launcher, console))


def main() -> None:
    # If one of our standard streams is closed, the next socket would take its place.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    # A shell starts background jobs with SIGINT ignored, and our workers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    commandline.run(meshrun)
