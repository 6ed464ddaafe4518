"""Slurm's hostlists, such as `rack[0-1]-node[08-10,12]-ib,login`."""

import itertools
import math
import re

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_HOSTS

_ITEM = r"(?:[^\s,\[\]]|\[[^\[\]]*\])+"
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand(text: str, what: str) -> list[str]:
    """The names, in the order written. `what` names the text in an error."""

    def refusal(why: str) -> UsageError:
        return UsageError(f"{what} is {text!r}, {why}. Write it like node[01-04,07],login.")

    if re.sub(_ITEM, "", text).strip(", \t\r\n"):
        raise refusal("whose brackets don't match")
    names: list[str] = []
    for item in re.findall(_ITEM, text):
        pieces = re.split(r"\[(.*?)\]", item)
        choices = [[piece] for piece in pieces]
        for index in range(1, len(pieces), 2):
            choices[index] = []
            for part in pieces[index].split(","):
                match = _RANGE.fullmatch(part.strip())
                if not match or (high := int(match[2] or match[1])) < (low := int(match[1])):
                    raise refusal(f"where {part!r} is not a number or an ascending range")
                if len(choices[index]) + high - low >= MAX_HOSTS:
                    raise refusal(f"which is over the limit of {MAX_HOSTS} hosts")
                choices[index] += [str(n).zfill(len(match[1])) for n in range(low, high + 1)]
        if len(names) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise refusal(f"which is over the limit of {MAX_HOSTS} hosts")
        names += map("".join, itertools.product(*choices))
    if not names:
        raise refusal("which names no host")
    return names
