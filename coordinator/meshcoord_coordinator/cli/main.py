"""The `coordinator` command. Heavy imports wait until a subcommand needs them."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshcoord_common.cli import commandline
from meshcoord_common.cli.commandline import (
    client_tls_options,
    option,
    seconds,
    tls_options,
    token_options,
)
from meshcoord_common.rpc.credentials import ensure_token
from meshcoord_protocol.address import DEFAULT_ADDRESS, Address
from meshcoord_protocol.limits import HOST_TIMEOUT

if TYPE_CHECKING:
    from meshcoord import Client

_HTTP_PORT = 29401
# For a job that was started in the background a moment ago.
_LAUNCH_SECONDS = 5.0


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="meshcoord")
def coordinator() -> None:
    """Run a meshcoord coordinator, or ask one about its jobs.

    \b
    Example:
      coordinator serve --listen 0.0.0.0:29400
    """


@coordinator.command()
@option("--listen", default=str(DEFAULT_ADDRESS), metavar="HOST:PORT", help="Where to listen.")
@option(
    "--store",
    metavar="STORE",
    help="sqlite:PATH, etcd://[USER@]HOST:PORT,.../PREFIX or memory.  "
    "[default: ~/.local/state/meshcoord/coordinator.db]",
)
@option("--http", metavar="HOST:PORT", help="Also serve a read-only page, and /metrics.")
@option(
    "--host-timeout",
    type=seconds,
    default=HOST_TIMEOUT,
    help="How long a host may be out of contact.",
)
@option(
    "--advertise",
    metavar="HOST:PORT",
    help="Where a follower sends callers while we lead.  [default: where we listen]",
)
@commandline.on_event_option
@commandline.log_format_option
@token_options
@tls_options("--tls", "Serve TLS with this certificate.", "Let in only this authority's clients.")
@tls_options("--etcd", "Our certificate for etcd.", "Use TLS for etcd, and trust this authority.")
@option("--etcd-password-file", type=click.Path(path_type=Path), help="For the USER of --store.")
def serve(**flags: Any) -> None:
    """Serve jobs until interrupted. Of several coordinators on one etcd, one leads.

    \b
    Example:
      coordinator serve --listen 0.0.0.0:29400 --store sqlite:jobs.db
    """
    import asyncio

    from meshcoord_common.rpc.tls import Tls
    from meshcoord_coordinator.cli import serve_log
    from meshcoord_coordinator.rpc.server import Settings
    from meshcoord_coordinator.serve import advertised, serve_until_signalled
    from meshcoord_coordinator.stores import open_store

    serve_log.set_up(flags["log_format"])
    listen, store = Address.parse(flags["listen"]), flags["store"]
    http, advertise = (
        None if flags[name] is None else Address.parse(flags[name], default_port)
        for name, default_port in (("http", _HTTP_PORT), ("advertise", 0))
    )
    tls, etcd_tls = (
        Tls(flags[f"{name}_cert"], flags[f"{name}_key"], flags[f"{name}_ca"], f"--{name}")
        for name in ("tls", "etcd")
    )
    settings = Settings(
        listen,
        token=None if flags["insecure"] else ensure_token(flags["token_file"]),
        tls=tls,
        host_timeout=flags["host_timeout"],
        advertise=lambda listening: advertised(listening, advertise, store),
    )
    opening = functools.partial(open_store, store, etcd_tls, flags["etcd_password_file"])
    asyncio.run(serve_until_signalled(settings, opening, http, flags["on_event"]))


def _operator_command(function: Callable[..., int | None]) -> click.Command:
    """A subcommand that is handed a connected `client`, and `as_json`."""

    @coordinator.command()
    @option(
        "--coordinator",
        metavar="HOST:PORT,...",
        help=f"Whom to ask.  [default: your job's on this machine, or {DEFAULT_ADDRESS}]",
    )
    @option("--json", "as_json", is_flag=True, help="Print JSON.")
    @token_options
    @client_tls_options
    @functools.wraps(function)
    def connected(coordinator: str | None, **rest: Any) -> int | None:
        from meshcoord import Client

        names = ("token_file", "insecure", "tls_cert", "tls_key", "tls_ca")
        with Client(coordinator, **{name: rest.pop(name) for name in names}) as client:
            return function(client, **rest)

    return connected


@_operator_command
@click.argument("job", required=False)
@option("--watch", is_flag=True, help="Wait for the job, and keep it up to date until it ends.")
def status(client: Client, job: str | None, watch: bool, as_json: bool) -> None:
    """Show what a job is doing or waiting for, or list the jobs and recent runs.

    \b
    Example:
      coordinator status gpt --watch
    """
    from meshcoord_coordinator.cli import status

    if watch:
        status.watch(client, job, as_json)
    else:
        status.show(client, job, as_json)


@_operator_command
@click.argument("job")
@option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
def events(client: Client, job: str, follow: bool, as_json: bool) -> None:
    """Print what has happened to a job, one event a line.

    \b
    Example:
      coordinator events gpt --follow
    """
    from meshcoord_coordinator.cli import records, render

    for event in records.who_knows(client, job).events(job, follow=follow):
        click.echo(json.dumps(event) if as_json else render.event_line(event))


@_operator_command
@click.argument("job")
@option("--now", is_flag=True, help="Kill the workers without waiting for them to exit.")
def stop(client: Client, job: str, now: bool, as_json: bool) -> None:
    """End a job, and wait until its workers have gone.

    \b
    Example:
      coordinator stop gpt
    """
    outcome = client.stop(job, now=now)
    already = "" if outcome["phase"] == "stopped" else "had already "
    click.echo(json.dumps(outcome) if as_json else f"job {job} {already}{outcome['phase']}")
    if not as_json and not already and outcome["cause"]:
        click.echo(f"warning: it did not stop cleanly: {outcome['cause']['message']}", err=True)


@_operator_command
@click.argument("job")
@option("--mode", metavar="per-device|spmd", help="The next generation's mode.")
@option("--mesh", metavar="AXES", help="The next generation's mesh, over the same devices.")
@option("--discard-snapshots", is_flag=True, help="Let restore() find none, as in a new job.")
@option("--now", is_flag=True, help="Kill the workers without waiting for them to exit.")
def restart(
    client: Client,
    job: str,
    mode: str | None,
    mesh: str | None,
    discard_snapshots: bool,
    now: bool,
    as_json: bool,
) -> None:
    """Start a job's next generation. This doesn't spend --max-restarts.

    An elastic job goes on adapting along one axis, even if --mesh gives every size.

    \b
    Example:
      coordinator restart gpt --mode per-device
    """
    status = client.restart(job, mode=mode, mesh=mesh, discard_snapshots=discard_snapshots, now=now)
    click.echo(json.dumps(status) if as_json else f"job {job} is restarting")


@_operator_command
@click.argument("job")
@click.argument("host")
def drain(client: Client, job: str, host: str, as_json: bool) -> None:
    """Take a host out of a job, and wait until its workers have gone.

    All ranks are asked to stop at one step, and the job goes on with a spare if it has one.

    \b
    Example:
      coordinator drain gpt node7
    """
    before = client.status(job)["cause"]
    status = client.drain(job, host)
    now = status["reason"] if status["phase"] == "waiting" else status["phase"]
    click.echo(json.dumps(status) if as_json else f"{host} has left job {job}, which is {now}")
    if not as_json and status["cause"] not in (None, before) and not status["cause"]["preempted"]:
        click.echo(f"warning: it did not stop cleanly: {status['cause']['message']}", err=True)


@_operator_command
@click.argument("job")
@option("--generation", type=int, metavar="G", help="Explain this one's failure instead.")
def why(client: Client, job: str, generation: int | None, as_json: bool) -> None:
    """Explain a job's latest failure: its cause, its victims, and the time that it cost.

    \b
    Example:
      coordinator why gpt
    """
    from meshcoord_coordinator.cli import records

    verdict = records.who_knows(client, job).why(job, generation=generation)
    click.echo(json.dumps(verdict) if as_json else verdict["message"])


@_operator_command
@click.argument("job")
def stacks(client: Client, job: str, as_json: bool) -> None:
    """Show what every worker's main thread is doing now, the odd ones first.

    \b
    Example:
      coordinator stacks gpt
    """
    found = client.stacks(job)
    text = "\n\n".join(stack["message"] for stack in found)
    click.echo(json.dumps({"stacks": found}) if as_json else text)


@_operator_command
@click.argument("job")
@option("--rank", type=int, metavar="R", help="Whose.  [default: a failure's cause, or 0]")
@option("--generation", type=int, metavar="G", help="From which.  [default: the latest]")
@option("--follow", "-f", is_flag=True, help="Keep printing, through restarts, until the job ends.")
def logs(client: Client, job: str, as_json: bool, **which: Any) -> None:
    """Print what one rank has printed, on whichever host it runs.

    \b
    Example:
      coordinator logs gpt --rank 5 --follow
    """
    from meshcoord_coordinator.cli import rank_output

    rank_output.show(client.logs(job, **which), as_json)


@_operator_command
@click.argument("job")
@option("--rank", type=int, default=0, metavar="R", help="Whose.")
@option("--steps", type=int, default=3, metavar="N", help="How many.")
@option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to save it. A name that ends in .gz is compressed.  [default: JOB-rankR.json]",
)
def profile(client: Client, job: str, as_json: bool, **which: Any) -> None:
    """Save a Chrome trace of a torch rank's next steps, while the job trains on.

    \b
    Example:
      coordinator profile gpt --rank 5
    """
    from meshcoord_coordinator.cli.profile import save

    save(client, job, as_json, **which)


@_operator_command
@click.argument("job")
def wait(client: Client, job: str, as_json: bool) -> int:
    """Wait until a job has ended, and exit with its code.

    \b
    Example:
      coordinator wait gpt
    """
    from meshcoord_coordinator.cli.status import wait_until_known
    from meshcoord_protocol.text import strip_control_characters

    wait_until_known(client, job, _LAUNCH_SECONDS)
    outcome = client.wait(job)
    text = strip_control_characters(f"job {job} {outcome['phase']}: {outcome['reason']}")
    click.echo(json.dumps(outcome) if as_json else text)
    return int(outcome["exit_code"])


@coordinator.command()
@option("--mesh", default="dp=-1", metavar="AXES", help="Such as dp=-1,tp=4.")
@option("--mode", default="per-device", metavar="per-device|spmd", help="How devices map to ranks.")
@option(
    "--hostfile", type=click.Path(path_type=Path), help="Lines of NAME slots=8 topology=ZONE/RACK."
)
@option("--hosts", "hostlist", metavar="LIST", help="A Slurm hostlist, such as 'node[01-04]'.")
@option("--from-env", is_flag=True, help="Take the hosts from the scheduler's variables.")
@option(
    "--devices-per-host",
    "devices",
    type=int,
    metavar="N",
    help="Where the hosts don't say.  [default: 1]",
)
@option("--nnodes", type=int, metavar="N", help="Use only the tightest N hosts.")
@option("--json", "as_json", is_flag=True, help="Print JSON.")
def plan(mesh: str, mode: str, nnodes: int | None, as_json: bool, **where: Any) -> None:
    """Show where a mesh would go. It needs no cluster and no coordinator.

    \b
    Example:
      coordinator plan --mesh dp=-1,tp=4 --hosts 'node[01-04]' --devices-per-host 8
    """
    from meshcoord_coordinator.cli.plan import list_hosts, plan_json
    from meshcoord_protocol.job import Mode
    from meshcoord_protocol.mesh import Mesh

    axes = Mesh.parse(mesh)
    hosts = list_hosts(**where, say=lambda line: click.echo(line, err=True))
    planned = plan_json(hosts, axes, Mode.parse(mode), nnodes)
    if as_json:
        click.echo(json.dumps(planned))
    else:
        from meshcoord_coordinator.cli import render

        render.show_plan(planned)


@coordinator.command()
@option(
    "--token-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Use this file, not MESHCOORD_TOKEN or ~/.config/meshcoord/token.",
)
def token(token_file: Path | None) -> None:
    """Print this machine's token, making one if there is none.

    \b
    Example:
      coordinator token | ssh node2 'umask 077; cat > meshcoord.token'
    """
    click.echo(ensure_token(token_file))


def main() -> None:
    commandline.silence_grpc()
    commandline.run(coordinator)
