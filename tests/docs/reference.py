"""The reference pages, made from the real commands and the real client: `make reference`."""

import inspect
import re
import textwrap

import click

import meshcoord
from meshcoord_agent.cli import meshrun
from meshcoord_coordinator.cli.main import coordinator
from tests.support.harness import ROOT

COMMANDS = {"meshrun": meshrun} | {f"coordinator {n}": c for n, c in coordinator.commands.items()}
MADE = "<!-- Made by `make reference`. -->"
CONNECTING = ("--coordinator", "--json", "--token-file", "--insecure", "--tls-cert", "--tls-key")
CONNECTING += ("--tls-ca",)


def flag_table(command, is_wanted):
    rows, context = [], click.Context(command)
    for flag in command.params:
        if isinstance(flag, click.Option) and not flag.hidden and is_wanted(flag.opts[0]):
            meaning = re.sub(r" +\[default: (.*)\]", r" Default: \1.", flag.help)
            if type(flag.default) in (str, int, float) and flag.default != "":
                meaning += f" Default: `{flag.default}`."
            cells = (f"`{flag.get_help_record(context)[0]}`", meaning)
            rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows]) if rows else ""


def cli_page():
    parts = [
        "# Command reference",
        MADE,
        "The guides are [meshrun](meshrun.md#flags) and [the coordinator](coordinator.md).\n"
        "Most commands also take [the flags for asking](#flags-for-asking).",
    ]
    for name, command in COMMANDS.items():
        about, _, examples = inspect.cleandoc(command.help).partition("\b\n")
        pieces = command.collect_usage_pieces(click.Context(command))
        connects = {flag.opts[0] for flag in command.params} >= set(CONNECTING)
        parts += [
            f"## `{' '.join([name, *pieces[1:]])}`",
            about.strip(),
            f"```sh\n{textwrap.dedent(examples.partition(chr(10))[2])}\n```",
            flag_table(command, lambda flag, skip=connects: not (skip and flag in CONNECTING)),
        ]
    parts += ["## Flags for asking", "Each command that asks a coordinator takes these too."]
    parts += [flag_table(coordinator.commands["wait"], bool)]
    return "\n\n".join(filter(None, parts)) + "\n"


def described(name, value):
    signature = ""
    if inspect.isfunction(value) or value is meshcoord.Client:
        whole = inspect.signature(value)
        bare = [
            p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"
        ]
        signature = whole.replace(parameters=bare, return_annotation=whole.empty)
    text = re.sub(r"(?m)^(Args|Raises):\n", "", inspect.getdoc(value))
    text = re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", text)
    if inspect.isclass(value) and issubclass(value, Exception):
        text += f" It derives from {' and '.join(f'`{b.__name__}`' for b in value.__bases__)}."
    return f"{'###' if '.' in name else '##'} `{name}{signature}`\n\n{text}"


def api_page():
    parts = [
        "# API reference",
        MADE,
        "These are all the public names of `import meshcoord`. [Client library](client.md) is the "
        "guide,\nand lists the session's plain attributes.",
    ]
    first = ["init", "Session", "launch", "Client", "Error"]
    for name in dict.fromkeys([*first, *meshcoord.__all__]):
        parts.append(described(name, value := getattr(meshcoord, name)))
        if name in ("Session", "Client"):
            members = {key: member for key, member in vars(value).items() if key[0] != "_"}
            parts += [described(f"{name}.{key}", member) for key, member in members.items()]
    return "\n\n".join(parts) + "\n"


PAGES = {ROOT / "docs/cli.md": cli_page, ROOT / "docs/api.md": api_page}

if __name__ == "__main__":
    for path, make in PAGES.items():
        path.write_text(make())
