"""Writing the last snapshot when the coordinator has gone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from meshcoord_agent.core.snapshots.machine import SnapshotCore
from meshcoord_agent.snapshots.disk import meeting
from meshcoord_agent.snapshots.disk.folder import Folder
from meshcoord_agent.snapshots.disk.rounds import Rounds
from meshcoord_agent.snapshots.disk.threads import in_thread, in_words
from meshcoord_agent.snapshots.parts import Part
from meshcoord_protocol.errors import Error
from meshcoord_protocol.snapshots import SnapshotId


class WritingAlone:
    def __init__(
        self,
        host: str,
        folder: Folder,
        rounds: Rounds,
        core: SnapshotCore[Part],
        say: Callable[[str], None],
    ) -> None:
        self._host, self._folder, self._rounds = host, folder, rounds
        self._core, self._say = core, say
        # The snapshot on which the hosts have agreed, or else why it isn't written.
        self._agreed: SnapshotId | None = None
        self._trouble = ""

    @property
    def has_newer(self) -> bool:
        held = (part.id.snapshot for part in self._core.ledger.whole())
        return any(not self._agreed or each > self._agreed for each in held)

    async def write(self, occasion: str) -> None:
        """With the other hosts that come to this occasion."""
        core, rounds = self._core, self._rounds
        if not (parts := [part.id for part in core.ledger.whole()]):
            return
        rounds.give_up()
        host_rank = core.assignment.host_rank if core.has_started else -1
        agree = partial(meeting.agree, self._folder, occasion, self._host, host_rank, parts)
        try:
            order = await in_thread(agree)
            await rounds.look()
        except (Error, OSError) as error:
            self._trouble = in_words(error)
            return
        if not order or not order.snapshot:
            self._trouble = "the hosts that are left hold none that is whole"
            return
        known = filter(None, (rounds.newest_on_disk, self._agreed))
        if order.host_ranks and all(each < order.snapshot for each in known):
            rounds.begin(order, is_alone=True)
            await rounds.wait()
            if rounds.report.has_failed:
                self._trouble = rounds.report.why or "this host no longer held it"
                return
            if 0 in order.host_ranks and rounds.report.snapshots:
                newest = rounds.report.snapshots[0]
                self._say(f"step {newest.first.snapshot.step} is on disk, in {newest.path}")
        self._agreed, self._trouble = order.snapshot, ""

    def tell_of_trouble(self) -> None:
        if self._trouble:
            self._say(f"warning: the last snapshot was not written to disk: {self._trouble}")
