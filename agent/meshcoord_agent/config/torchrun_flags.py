"""torchrun's flags, in both its spellings, abbreviated, and as PET_* variables."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Callable
from typing import Any

import click

from meshcoord_agent.config.flags import Flags
from meshcoord_common.cli.commandline import VARIABLE_PREFIX, F, option, seconds

_NAMES: set[str] = set()
_MEANINGLESS = {
    "monitor_interval": "we hear of a worker's exit at once",
    "start_method": "workers are forked from a template, unless --no-warm is given",
    "event_log_handler": "`coordinator events` has the events",
    "logs_specs": "logs always have torchrun's default layout",
}


class AbbreviatingCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """argparse takes any unambiguous beginning of a flag, and people write --nnode."""
        try:
            return super().parse_args(ctx, list(args))
        except click.NoSuchOption as unknown:
            typed = unknown.option_name
            meant = [name for name in _NAMES if name.startswith(typed.replace("_", "-"))]
            places = [at for at, word in enumerate(args) if _spelled(word) == _spelled(typed)]
            if len(meant) != 1 or not places:
                raise
        _, equals, value = args[at := places[0]].partition("=")
        return self.parse_args(ctx, [*args[:at], meant[0] + equals + value, *args[at + 1 :]])


def _spelled(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def _flag(name: str, *more: str, **settings: Any) -> Callable[[F], F]:
    _NAMES.add(name)
    return option(name, *more, prefixes=(VARIABLE_PREFIX, "PET_"), **settings)


def _matching(pattern: str, text: str, form: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text.strip(), re.ASCII)):
        raise click.BadParameter(f"{text!r} is {form}.")
    return match


def host_range(text: str) -> tuple[int, int]:
    match = _matching(r"(\d{1,9})(?::(\d{1,9}))?", text, "neither a number of hosts nor MIN:MAX")
    return int(match[1]), int(match[2] or match[1])


def device_count(text: str) -> int | str:
    match = _matching(r"([-+]?\d{1,9})|[a-z]+", text, "not a number, auto, gpu or cpu")
    return int(match[1]) if match[1] else match[0]


def streams(text: str) -> dict[int | None, int]:
    """The streams for each local rank: 1 is stdout, 2 stderr and 3 both. None is every rank."""
    pair = r"\d{1,9}:[0-3]"
    match = _matching(rf"([0-3])|{pair}(,{pair})*", text, "not 0, 1, 2, 3, or a list like 0:1,1:3")
    if match[1]:
        return {None: int(match[1])}
    return {int(entry[:-2]): int(entry[-1]) for entry in match[0].split(",")}


def local_ranks(text: str) -> frozenset[int]:
    match = _matching(r"(\d{1,9}( *, *\d{1,9})*)?", text, "not a list of local ranks, like 0,1")
    return frozenset(int(rank) for rank in match[0].split(",") if rank)


def filters(text: str) -> tuple[str, ...]:
    """Two commas stand for one that is part of the text."""
    return tuple(part.replace(",,", ",") for part in re.findall(r"(?:,,|[^,])+", text))


def signals(text: str) -> tuple[signal.Signals, ...]:
    names = list(filter(None, map(str.strip, text.split(","))))
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise click.BadParameter(f"{name!r} is not a signal that we can handle, like SIGUSR1.")
    return tuple(signal.Signals[name] for name in names)


def settings(text: str) -> dict[str, str]:
    """Quotes are dropped: a line that has passed through a YAML file or a script often has some."""
    form, text = "not a list like join_timeout=900,is_host=1", re.sub("['\"]", "", text)
    entries = text.split(",") if text.strip() else []
    matches = (_matching(r"([^=]+?)\s*=\s*(.+)", entry, form) for entry in entries)
    return {match[1]: match[2] for match in matches}


def _timeout(text: str) -> float:
    return 0.0 if text.strip() == "0" else seconds(text)


_PORT = click.IntRange(0, 2**16 - 1)
_FLAGS: list[Callable[[Any], Any]] = [
    _flag(
        "--nnodes",
        type=host_range,
        metavar="N|MIN:MAX",
        help="How many hosts.  [default: the scheduler's, or 1]",
    ),
    _flag(
        "--nproc-per-node",
        type=device_count,
        metavar="N|auto|gpu|cpu",
        help="How many devices, with a worker for each.",
    ),
    _flag("--node-rank", type=int, metavar="N", help="This host's slot.  [default: by topology]"),
    _flag("--standalone", is_flag=True, help="Ignore the scheduler's variables, and --rdzv-*."),
    _flag(
        "--max-restarts", default=0, metavar="N", help="How many worker failures the job survives."
    ),
    _flag(
        "--shutdown-timeout",
        type=_timeout,
        metavar="SECONDS",
        help="How long workers have to exit.  [default: 30, or 900 for a save]",
    ),
    _flag("--module", "-m", is_flag=True, help="SCRIPT is a module, as with python -m."),
    _flag("--no-python", is_flag=True, help="SCRIPT is a program, such as a shell wrapper."),
    _flag("--run-path", is_flag=True, help="SCRIPT is a Python file, whatever else is said."),
    _flag("--master-addr", metavar="HOST", help="Where --node-rank 0 embeds the coordinator."),
    _flag("--master-port", type=_PORT, metavar="PORT", help="Its port there.  [default: 29500]"),
    _flag(
        "--rdzv-backend",
        metavar="static|c10d|etcd",
        help="Only with static does a host need a --node-rank.",
    ),
    _flag("--rdzv-endpoint", metavar="HOST:PORT", help="Where an agent embeds the coordinator."),
    _flag("--rdzv-id", metavar="NAME", help="As --job."),
    _flag(
        "--rdzv-conf",
        type=settings,
        default="",
        metavar="KEY=VALUE,...",
        help="is_host, store_type, and timeouts.",
    ),
    _flag("--local-addr", metavar="HOST", help="The address by which other hosts know this one."),
    _flag(
        "--role",
        # click passes over a variable that is empty.
        default=lambda: os.environ.get("PET_ROLE", "default"),
        show_default=False,
        help="The workers' ROLE_NAME.  [default: default]",
    ),
    _flag("--log-dir", metavar="FOLDER", help="Where logs and error files go."),
    _flag(
        "--redirects", "-r", type=streams, metavar="0-3", help="Log stdout (1), stderr (2) or both."
    ),
    _flag("--tee", "-t", type=streams, metavar="0-3", help="The same, and show them too."),
    _flag(
        "--local-ranks-filter", type=local_ranks, metavar="N,...", help="Show only these workers."
    ),
    _flag(
        "--duplicate-stdout-filters",
        type=filters,
        metavar="TEXT,...",
        help="Collect teed lines that have one of these.",
    ),
    _flag(
        "--duplicate-stderr-filters", type=filters, metavar="TEXT,...", help="The same for stderr."
    ),
    _flag(
        "--numa-binding",
        type=click.Choice(["node", "socket", "exclusive", "core-complex"]),
        help="Keep each worker on CPUs near its GPU.",
    ),
    _flag("--virtual-local-rank", is_flag=True, help="Show each worker one GPU, and LOCAL_RANK=0."),
    _flag(
        "--signals-to-handle",
        type=signals,
        metavar="SIG,...",
        help="More signals that end the job.",
    ),
    *(_flag("--" + name.replace("_", "-"), hidden=True) for name in _MEANINGLESS),
]


def torchrun_options(command: F) -> F:
    for add_flag in reversed(_FLAGS):
        command = add_flag(command)
    return command


def mention_meaningless(flags: Flags, say: Callable[[str], None]) -> None:
    for name, why in _MEANINGLESS.items():
        if getattr(flags, name) is not None:
            say(f"--{name.replace('_', '-')} has no effect: {why}")
