"""The `meshrun` command. It starts the template before it imports gRPC, so that the two overlap."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshcoord_agent import signals
from meshcoord_agent.config import pod, torchrun_flags
from meshcoord_agent.config.flags import Flags
from meshcoord_common.cli import commandline
from meshcoord_common.cli.commandline import (
    client_tls_options,
    format_error,
    option,
    seconds,
    token_options,
)
from meshcoord_protocol.errors import Error
from meshcoord_protocol.job import DeviceKind, Mode, Outcome, Phase, Runtime

if TYPE_CHECKING:
    from meshcoord_agent.output.agent_log import AgentLog


def _choice(words: Iterable[str]) -> Any:
    return click.Choice([str(word) for word in words])


@click.command(
    cls=torchrun_flags.AbbreviatingCommand,
    context_settings={
        "allow_interspersed_args": False,
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        # torchrun takes --nproc_per_node too.
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
# A flag that is a plain click.option has no variable. `coordinator plan` reads MESHCOORD_HOSTS.
@click.option("--hosts", metavar="LIST", help="Start an agent on each by ssh, as in 'node[01-04]'.")
@click.option(
    "--hostfile", type=click.Path(path_type=Path), help="The same, from lines of NAME slots=8."
)
@click.option("--detach", is_flag=True, help="Return once the job is launched on those hosts.")
@option("--ssh", metavar="CMD", help="What to run as CMD HOST COMMAND.  [default: ssh -T]")
@option("--export", multiple=True, metavar="NAME,...", help="More variables to give those hosts.")
@option(
    "--check", is_flag=True, help="Test the hosts' devices and links first. It needs no SCRIPT."
)
@click.option("--health-check", metavar="CMD", help="Set a host aside if this fails on it.")
@commandline.on_event_option
@option("--coordinator", metavar="HOST:PORT,...", help="Whom to join.  [default: embed one]")
@option(
    "--job", metavar="NAME", help="Agents that give one name form a job.  [default: USER-SCRIPT]"
)
@option("--spares", default=0, metavar="N", help="Keep N of the scheduler's hosts in reserve.")
@option("--strict", is_flag=True, help="Refuse a host whose versions, script or settings differ.")
@option(
    "--devices-per-host",
    "devices",
    type=int,
    metavar="N",
    help="How many devices this host brings.  [default: every accelerator, or 1 on CPU]",
)
@option(
    "--mesh", metavar="AXES", help="Such as dp=-1,tp=4, where -1 is inferred.  [default: dp=-1]"
)
@option("--runtime", type=_choice(Runtime), help="The framework.  [default: what SCRIPT imports]")
@option(
    "--mode",
    type=_choice(Mode),
    help="A worker for each device, or for each host.  [default: spmd, but not for torch]",
)
@option("--device", type=_choice(["auto", *DeviceKind]), default="auto", help="The kind to use.")
@option("--eager", is_flag=True, help="Connect groups when they are made. The default.")
@option("--lazy", is_flag=True, help="Connect groups when they are first used.")
@option("--split", is_flag=True, help="Split groups from the world. The default where possible.")
@option("--no-split", is_flag=True, help="Make each group anew, among its members only.")
@option("--auto-sharding", is_flag=True, help="Let PyTorch/XLA choose shardings, in mode spmd.")
@option("--host-id", metavar="NAME", help="This host's name in the job.  [default: the hostname]")
@option(
    "--topology", default="", metavar="ZONE/RACK", help="Where it is. Neighbours get near ranks."
)
@option("--join-timeout", type=seconds, help="How long to wait for hosts.  [default: 600]")
@option(
    "--hang-timeout",
    type=commandline.seconds_or_auto,
    metavar="SECONDS|auto",
    help="End a generation that has hung for this long, or for far longer than any pause.",
)
@option(
    "--first-step-timeout",
    type=seconds,
    help="End a generation in which a rank makes no first step in this long.",
)
@option(
    "--restart-window",
    type=seconds,
    help="Let --max-restarts count only the failures in this much running.  [default: all]",
)
@option(
    "--restart-backoff",
    type=float,
    metavar="SECONDS",
    help="The first pause when generations fail in a row without progress.  [default: 10]",
)
@option(
    "--preload", default="", metavar="MODULE,...", help="More libraries that workers may share."
)
@option("--no-warm", is_flag=True, help="Start each worker as a new Python process.")
@option(
    "--share-compile-cache",
    is_flag=True,
    help="Copy what Inductor, Triton and JAX have compiled to spares and new hosts.",
)
@option("--no-monitor", is_flag=True, help="Don't watch workers for stalls and slow ranks.")
@option(
    "--rendezvous-port",
    type=click.IntRange(1, 2**16 - 1),
    metavar="PORT",
    help="For the TCPStore or JAX's service, behind a firewall.  [default: any]",
)
@option(
    "--snapshots",
    is_flag=True,
    help="Keep the state of Trainer, Lightning or torchtitan in memory, and restart from there.",
)
@option(
    "--snapshot-every",
    type=click.IntRange(1, 10**9),
    metavar="STEPS",
    help="Implies --snapshots.  [default: as often as a budget of 2% of the time allows]",
)
@option(
    "--snapshot-dir",
    metavar="DIR",
    help="Write snapshots to this shared folder too, and resume from it. Implies --snapshots.",
)
@option("--snapshot-dir-every", type=seconds, help="How often to write there.  [default: 300]")
@click.option(
    "--discard-snapshots", is_flag=True, help="Start afresh, and move those in that folder aside."
)
@option(
    "--snapshot-copies",
    type=int,
    metavar="N",
    help="How many other hosts keep a copy of each one's snapshots.  [default: 1]",
)
@option(
    "--snapshot-addr",
    metavar="ADDRESS_OR_INTERFACE",
    help="The network for those copies.  [default: the one that reaches the coordinator]",
)
@option(
    "--snapshot-port",
    type=click.IntRange(1, 2**16 - 1),
    metavar="PORT",
    help="For those copies, behind a firewall.  [default: any]",
)
@commandline.log_format_option
@token_options
@client_tls_options
@torchrun_flags.torchrun_options
@click.version_option(package_name="meshcoord")
@click.argument("script", required=False)
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def meshrun(**given: Any) -> int:
    """Run SCRIPT on this host's devices, as part of a job. What follows SCRIPT is the script's.

    The flags from --nnodes on are torchrun's.

    \b
    Examples:
      meshrun --nproc-per-node 4 train.py
      meshrun --hosts 'node[01-04]' train.py
      meshrun --coordinator node1:29400 --job gpt --nnodes 2 \\
              --nproc-per-node 8 --mesh dp=-1,tp=4 train.py --lr 3e-4
    """
    flags = Flags(**given)
    if flags.script is None and not flags.check:
        raise click.MissingParameter(param_type="argument", param_hint="'SCRIPT'")
    if has_hosts := flags.hosts is not None or bool(flags.hostfile):
        from meshcoord_agent.ssh.launch import launch

        log, outcome = launch(flags)
    elif flags.detach:
        raise click.UsageError("--detach needs --hosts or --hostfile.")
    else:
        log, outcome = run_job(flags)
    job = log.fields["job"]
    if outcome.phase is Phase.FAILED:
        failed = f"job {job} failed: {outcome.message}" if flags.script else outcome.message
        click.echo(log.stamp() + format_error(failed, flags.log_format, **log.fields), err=True)
        pod.leave_message(f"{failed}\n{_verdict_in(outcome)}")
        return pod.exit_code_for_good(outcome.exit_code)
    if outcome.phase is Phase.STOPPED:
        stopped = f"{'ending' if has_hosts else 'leaving'} job {job}: {outcome.message}"
        log.say(stopped, is_routine=True)
        pod.leave_message(stopped)
    return outcome.exit_code


def _verdict_in(outcome: Outcome) -> str:
    from meshcoord_common.reports.verdict_text import explain

    return explain(outcome.verdict) if outcome.verdict else ""


def run_job(flags: Flags) -> tuple[AgentLog, Outcome]:
    """Take part in a job. Returns the agent's log, and how the job ended."""
    gc.disable()  # An import makes many objects and little garbage.
    from meshcoord_agent.config.options import read_options
    from meshcoord_agent.output.agent_log import AgentLog
    from meshcoord_agent.output.console import Console
    from meshcoord_agent.output.log_files import LogFiles, write_error_file
    from meshcoord_agent.warm.template_process import TemplateProcess
    from meshcoord_hooks.jax.distributed import RUNTIME_HINT

    log = AgentLog(flags.log_format, flags.launcher.tell if flags.launcher else None)
    options = read_options(flags, log.say)
    log.fields.update(job=options.join.job, host=options.join.host.id)
    with (
        contextlib.closing(LogFiles(options.logging)) as logs,
        contextlib.closing(Console(log)) as console,
        contextlib.closing(TemplateProcess(options, console)) as template,
    ):
        commandline.silence_grpc()
        import asyncio

        from meshcoord_agent.main import serve

        gc.freeze()
        gc.enable()
        try:
            outcome = asyncio.run(serve(options, template, console, logs))
        except Error:
            if context := click.get_current_context(silent=True):
                context.ensure_object(dict)["stamp"] = log.stamp()
            raise
    output = outcome.verdict.cause.output if outcome.verdict else ()
    if options.runtime_is_default and any("/jax/" in line for line in output):
        outcome = replace(outcome, message=f"{outcome.message}\n{RUNTIME_HINT}")
    write_error_file(outcome)
    return log, outcome


def prepare_process() -> None:
    # If one of our standard streams is closed, the next socket would take its place.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    signals.set_up_for_launch()


def main() -> None:
    prepare_process()
    commandline.run(meshrun, pod.end_with)
