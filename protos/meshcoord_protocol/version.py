"""The value of version.proto, and this release's."""

from __future__ import annotations

from dataclasses import dataclass

from meshcoord_protocol.text import one_line

__version__ = "0.2.0"


@dataclass(frozen=True)
class Version:
    """The default is that of 0.1.0, which names none."""

    protocol: int = 0
    release: str = ""

    def __str__(self) -> str:
        return f"meshcoord {one_line(self.release or '0.1.0')} (protocol {self.protocol or 1})"


OURS = Version(2, __version__)


def mismatch(agent: Version, coordinator: Version) -> str:
    older = "agent" if agent.protocol < coordinator.protocol else "coordinator"
    return (
        f"the agent is {agent}, but the coordinator is {coordinator}. Upgrade the {older}, or "
        "use a coordinator of the agent's version."
    )
