"""The agent of `meshcoord.launch`: it dies with its caller, and leaves its outcome in a file."""

import json
import sys
from pathlib import Path

from meshcoord_agent import cli
from meshcoord_agent.config.flags import Flags
from meshcoord_agent.processes import linux
from meshcoord_protocol.errors import Error


def main() -> None:
    _, caller, report, *arguments = sys.argv
    linux.die_with(int(caller))
    cli.prepare_process()
    try:
        flags = Flags(**cli.meshrun.make_context("meshrun", arguments).params)
        _, outcome = cli.run_job(flags)
        code, message, verdict = outcome.exit_code, outcome.message, outcome.verdict
    except Error as error:
        code, message, verdict = error.exit_code, str(error), None
    ending = {"code": code, "message": message, "rank": verdict and verdict.cause.rank}
    Path(report).write_text(json.dumps(ending))
