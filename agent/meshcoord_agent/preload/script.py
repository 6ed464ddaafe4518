"""What the source of the script and of the user's modules says, read in full."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile

from meshcoord_agent.preload.command import Command
from meshcoord_agent.preload.scan_env_writes import MaySet, Sets, dotenv_files, dotenv_settings
from meshcoord_agent.preload.scan_imports import (
    Action,
    Calls,
    Opens,
    Patches,
    is_repeatable,
    read_script,
)
from meshcoord_agent.template.imports.sources import first_changed, stamps

# torch imports its compiler when one of these is first used, and that takes as long as torch does.
NEED_DYNAMO = ("torch.optim", "torch.compile", "parallel.DistributedDataParallel")


class Script:
    def __init__(
        self, command: Command, environment: Mapping[str, str], libraries: Collection[str]
    ) -> None:
        """`libraries` are packages that count as such wherever they are installed."""
        self._given = command, environment, {"meshcoord", *libraries}
        self._read()

    def settings_have_changed(self) -> bool:
        """Whether an edit has changed the variables that the script sets. It reads it again."""
        if not first_changed(self._files):
            return False
        before = self._settings, self.constants
        self._read()
        return (self._settings, self.constants) != before

    def will_repeat(self, name: str, value: str | None) -> bool:
        """Whether a variable that had this value in one start is sure to have it in the next."""
        return (name, value) in self.constants or name in self._stable

    def _read(self) -> None:
        self.actions = list(read_script(*self._given, NEED_DYNAMO))
        self._settings = [
            action for action in self.actions if isinstance(action, Sets | MaySet | Patches)
        ]
        # The values that the script gives to variables in so many words.
        self.constants = {(s.name, s.value) for s in self._settings if isinstance(s, Sets)}
        # Until the script calls something that we don't know, it can't compute anything new.
        opening = list(takewhile(is_repeatable, self.actions))
        self._stable = _computed(opening) - _computed(self.actions[len(opening) :])
        files = [action.file for action in self.actions if isinstance(action, Opens)]
        if any(isinstance(a, Calls) and a.function == "load_dotenv" for a in self.actions):
            home = self._given[0].home
            self.constants.update(dotenv_settings(home))
            files += dotenv_files(home)
        self._files = stamps(map(str, files))


def _computed(actions: Iterable[Action]) -> set[str]:
    return {action.name for action in actions if isinstance(action, MaySet)}
