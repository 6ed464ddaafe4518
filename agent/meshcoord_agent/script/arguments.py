"""A script's arguments, grouped by the flag that each seems to belong to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

# Only what is plainly a name counts as one: --lr, -b, or Hydra's model.layers=4.
_FLAG = re.compile(r"(--[a-zA-Z][\w.-]{0,63}|-[a-zA-Z])(=.*)?", re.DOTALL)
_SETTING = re.compile(r"([+~]{0,2}[a-zA-Z][\w./]{0,63})=[^=].*", re.DOTALL)


def by_name(arguments: Sequence[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = defaultdict(list)
    flag = ""
    for number, word in enumerate(arguments, start=1):
        if named := _FLAG.fullmatch(word):
            flag = name = named[1]
        elif (named := _SETTING.fullmatch(word)) and values.get(flag, [])[-1:] != [flag]:
            flag, name = "", named[1]
        else:
            name = flag or f"argument {number}"
        values[name].append(word)
    return values
