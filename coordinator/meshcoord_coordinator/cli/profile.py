"""`coordinator profile`: a trace, saved to a file."""

from __future__ import annotations

import gzip
import json
import os
import re
from pathlib import Path

import click

from meshcoord import Client
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.text import count


def save(
    client: Client, job: str, as_json: bool, rank: int, steps: int, output: Path | None
) -> None:
    name = re.sub(r"[^\w.-]", "_", job)
    output = output or Path(f"{name}-rank{rank}.json")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise UsageError(f"can't write {output}.")
    click.echo(f"waiting for rank {rank} to make {count(steps, 'step')}", err=True)
    trace = client.profile(job, rank=rank, steps=steps)
    try:
        output.write_bytes(gzip.compress(trace) if output.suffix == ".gz" else trace)
    except OSError as error:
        raise UsageError(f"can't write {output}: {error.strerror}.") from None
    text = f"wrote {output}, which Perfetto or chrome://tracing can open"
    click.echo(json.dumps({"file": str(output)}) if as_json else text)
