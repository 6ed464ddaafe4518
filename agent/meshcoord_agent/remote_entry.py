"""What `meshrun --hosts` runs on each host, through ssh."""

from meshcoord_agent import cli
from meshcoord_agent.config.flags import Flags
from meshcoord_agent.ssh.remote_host import RemoteHost
from meshcoord_protocol.job import Outcome


def _parse(arguments: list[str]) -> Flags:
    return Flags(**cli.meshrun.make_context("meshrun", arguments).params)


def _run_agent(flags: Flags) -> Outcome:
    cli.prepare_process()
    return cli.run_job(flags)[1]


def main() -> None:
    RemoteHost(_parse, _run_agent).serve()
