"""For tests that a parser reads any input or refuses it clearly, and never falls over."""

import contextlib

import click
from hypothesis import strategies as st

from meshcoord_protocol.errors import UsageError


def made_of(*pieces):
    """Text that gets deep into a grammar, which random text wouldn't."""
    numbers = st.sampled_from(["0", "1", "2", "08", "-1", "65536", "9" * 5000, "²", "٣"])
    piece = st.sampled_from(pieces) | numbers | st.text(max_size=1)
    return st.lists(piece, max_size=10).map("".join)


def refusal_allowed():
    return contextlib.suppress(UsageError, click.BadParameter)
