"""What both commands share: flags that are variables too, and errors without tracebacks."""

from __future__ import annotations

import math
import os
import re
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import click

from meshcoord_protocol.errors import Error, UsageError, exit_code_for_signal
from meshcoord_protocol.text import strip_control_characters

F = TypeVar("F", bound=Callable[..., Any])

VARIABLE_PREFIX = "MESHCOORD_"


def option(
    flag: str, *more: str, prefixes: Sequence[str] = (VARIABLE_PREFIX,), **settings: Any
) -> Callable[[F], F]:
    """`click.option`, where `--x-y` can also be given as MESHCOORD_X_Y."""
    variables = [
        prefix + name.removeprefix("--").replace("-", "_").upper()
        for prefix in prefixes
        for name in (flag, *more)
        if name.startswith("--")
    ]
    return click.option(flag, *more, envvar=variables, **settings)


def token_options(command: F) -> F:
    insecure = option("--insecure", is_flag=True, help="Use no token.")
    token_file = option(
        "--token-file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Read the token here, not from MESHCOORD_TOKEN or ~/.config/meshcoord/token.",
    )
    return token_file(insecure(command))


def tls_options(flag: str, cert: str, ca: str) -> Callable[[F], F]:
    """FLAG-cert, FLAG-key and FLAG-ca, with this help."""

    def decorate(command: F) -> F:
        for part, text in (("ca", ca), ("key", f"The key of {flag}-cert."), ("cert", cert)):
            command = option(f"{flag}-{part}", metavar="FILE", help=text)(command)
        return command

    return decorate


def client_tls_options(command: F) -> F:
    cert, ca = "Our certificate, for mutual TLS.", "Use TLS, and trust this authority."
    return tls_options("--tls", cert, ca)(command)


def log_format_option(command: F) -> F:
    def remember(context: click.Context, _: object, value: str) -> str:
        context.ensure_object(dict)["log_format"] = value
        return value

    return option(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        # So that a mistake in another flag is told in this format too.
        is_eager=True,
        callback=remember,
        help="For our own messages: json is an object a line.",
    )(command)


def on_event_option(command: F) -> F:
    """Unlike the other flags it is no variable, since it runs a command."""
    text = "Run this for each failure, stall, slow rank and end of a job, with JSON on its stdin."
    return click.option("--on-event", metavar="CMD", help=text)(command)


def seconds(text: str) -> float:
    """A click type for timeouts."""
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a number of seconds above 0.")


def seconds_or_auto(text: str) -> float | Literal["auto"]:
    try:
        return "auto" if text.strip().lower() == "auto" else seconds(text)
    except click.BadParameter:
        raise click.BadParameter(
            f"{text!r} is neither auto nor a number of seconds above 0."
        ) from None


def silence_grpc() -> None:
    """Turn off gRPC's own log, since we explain failures. Call it before gRPC is imported."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def format_error(message: str, log_format: str = "text", **fields: object) -> str:
    if log_format == "json":
        from meshcoord_common.cli.json_log import json_line

        return json_line("error", message, **fields)
    return (
        "error: "
        + textwrap.indent(strip_control_characters(message), " " * len("error: ")).lstrip()
    )


def run(
    command: click.Command, end_with: Callable[[Error], int] = lambda error: error.exit_code
) -> NoReturn:
    """Run a command, and exit with the code that it returns or that its error calls for."""
    # A guess, for mistakes that are found before any flag has been read.
    words = f"{' '.join(sys.argv)} --log-format={os.environ.get('MESHCOORD_LOG_FORMAT')}"
    chosen = {"log_format": "json" if re.search("--log.format[= ]json", words) else "text"}
    try:
        sys.exit(command.main(standalone_mode=False, obj=chosen))
    except click.UsageError as mistake:
        if type(mistake).__name__ == "NoArgsIsHelpError":  # Only from click 8.2 on.
            mistake.show()
            sys.exit(mistake.exit_code)
        path = mistake.ctx.command_path if mistake.ctx else command.name
        error: Error = UsageError(f"{mistake.format_message()}\nSee `{path} --help`.")
    except click.Abort:
        sys.exit(exit_code_for_signal(signal.SIGINT))
    except Error as raised:
        error = raised
    click.echo(chosen.get("stamp", "") + format_error(str(error), chosen["log_format"]), err=True)
    sys.exit(end_with(error))
