"""`coordinator logs`: a rank's output on stdout, and whose it is on stderr."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

import click

from meshcoord_common.reports.status_json import Json
from meshcoord_protocol.text import byte_size, strip_control_characters

# Another machine's text must not drive this terminal, overwrite its lines or reorder them.
_COLOURS_AND_MOVES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_LINE_ENDS = re.compile(r"\r+\n?")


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
        text = _LINE_ENDS.sub("\n", _COLOURS_AND_MOVES.sub("", piece["text"]))
        click.echo(_CONTROLS.sub(" ", text), nl=False)


def _note(text: str) -> None:
    click.echo(f"--- {strip_control_characters(text)}", err=True)
