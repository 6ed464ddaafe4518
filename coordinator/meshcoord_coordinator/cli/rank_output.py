"""`coordinator logs`: a rank's output on stdout, and whose it is on stderr."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

import click

from meshcoord_common.reports.status_json import Json
from meshcoord_protocol.text import byte_size, strip_control_characters

# Another machine's text must not drive this terminal. Tabs and progress bars do no harm.
_COLOURS_AND_MOVES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def show(pieces: Iterable[Json], as_json: bool) -> None:
    shown = None
    for piece in pieces:
        if as_json:
            click.echo(json.dumps(piece))
            continue
        if shown != (shown := piece["generation"]):
            _note(f"rank {piece['rank']} on host {piece['host']}, generation {shown}")
        if piece["skipped"]:
            where = f". All is in {piece['file']} there" if piece["file"] else ""
            _note(f"{byte_size(piece['skipped'])} are no longer kept{where}")
        click.echo(_CONTROLS.sub(" ", _COLOURS_AND_MOVES.sub("", piece["text"])), nl=False)


def _note(text: str) -> None:
    click.echo(f"--- {strip_control_characters(text)}", err=True)
