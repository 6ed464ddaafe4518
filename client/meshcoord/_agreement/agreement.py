"""Barriers, and the two things that are built on a barrier that carries data: agree and decide."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from meshcoord._agent_link import AgentLink
from meshcoord._agreement.hashing import digest, key_hashes
from meshcoord_protocol.errors import (
    BarrierTimeout,
    DecisionFailed,
    Disagreement,
    Unavailable,
    UsageError,
)
from meshcoord_protocol.job import BarrierFailure, Decided, Variant
from meshcoord_protocol.limits import MAX_VALUE_BYTES
from meshcoord_protocol.text import listed, named_ranks, one_line
from meshcoord_protocol.worker import EnterBarrier, Passed, RecallValue

_MOST_KEY_BYTES = 2**17
_MOST_SIDES = 4
UNDECIDED = object()

# A world of one with no agent decides for as long as its process lasts.
_decided_here: dict[str, bytes] = {}


class Agreement:
    """Comparisons and decisions among all ranks, made through the coordinator."""

    def __init__(self, agent: AgentLink | None, rank: int, world_size: int, timeout: float) -> None:
        self._agent = agent
        self._rank = rank
        self._world_size = world_size
        self.timeout = timeout

    def barrier(self, name: str, timeout: float | None) -> None:
        self._exchange("barrier()", EnterBarrier(name, timeout or self.timeout))

    def gather(self, name: str, payload: bytes) -> list[bytes]:
        """The distinct payloads of all ranks, or the commonest if there are many."""
        sides = self._exchange(name, EnterBarrier(name, self.timeout, payload))
        return [side.payload for side in sides]

    def agree(self, name: str, value: Any) -> None:
        """Hashes go round first. Only if they differ do the sides show their keys."""
        label = f"agree({name})"
        try:
            ours = digest(value).encode()
        except Exception:
            self._exchange("agree()", EnterBarrier(label, self.timeout, b"!"))
            raise
        sides = self._exchange("agree()", EnterBarrier(label, self.timeout, ours))
        if len(sides) == 1 and sides[0].payload == ours:
            return
        if broken := next((side for side in sides if side.payload == b"!"), None):
            raise UsageError(
                f"{label}: {named_ranks(broken.ranks)} had a value that can't be compared."
            )

        speaks = any(side.ranks[0] == self._rank for side in sides[:_MOST_SIDES])
        shown = _show_keys(value) if speaks else b""
        heard = self._exchange("agree()", EnterBarrier(f"{label}: keys", self.timeout, shown))
        tables = [json.loads(zlib.decompress(each.payload)) for each in heard if each.payload]
        raise _disagreement(name, sides, tables)

    def recall(self, name: str) -> Any:
        if self._agent is None:
            stored = _decided_here.get(name)
        else:
            answer = self._agent.ask(RecallValue(name, self.timeout))
            assert isinstance(answer, Decided)
            if answer.refusal:
                kind = UsageError if answer.is_final else Unavailable
                raise kind(f"can't decide {name!r}: {answer.refusal}.")
            stored = answer.value
        return UNDECIDED if stored is None else json.loads(stored)

    def decide(self, name: str, pick: Callable[[], Any]) -> Any:
        # A value is stored only as the barrier below is passed, so all ranks get one answer here.
        value = self.recall(name)
        return self.from_rank_zero(name, pick, keep=lambda _: True) if value is UNDECIDED else value

    def from_rank_zero(
        self, name: str, pick: Callable[[], Any], keep: Callable[[Any], bool]
    ) -> Any:
        """Rank 0 picks, and every rank gets the value. It is stored if `keep` says so."""
        label, payload, kept = f"decide({name})", b"", False
        if self._agent is None and self._world_size > 1:
            raise no_coordinator("decide()")
        if self._rank == 0:
            try:
                payload, kept = _as_json(name, value := pick()), keep(value)
            except Exception as error:
                told = f"{type(error).__name__}: {error}".removesuffix(": ")
                failed = b"!" + one_line(told).encode(errors="replace")
                self._exchange("decide()", EnterBarrier(label, self.timeout, failed))
                raise
        entry = EnterBarrier(label, self.timeout, payload, store_as=name if kept else "")
        [answer] = [side.payload for side in self._exchange("decide()", entry) if side.payload]
        if answer.startswith(b"!"):
            raise DecisionFailed(f"{label} failed: rank 0 raised {answer[1:].decode()}")
        if kept and self._agent is None:
            _decided_here[name] = answer
        return json.loads(answer)

    def _exchange(self, call: str, entry: EnterBarrier) -> Sequence[Variant]:
        """The different payloads that ranks brought, the commonest first."""
        if self._agent is None:
            if self._world_size > 1:
                raise no_coordinator(call)
            return [Variant(entry.payload, 1, (0,))]
        reply = self._agent.ask(entry)
        if isinstance(reply, BarrierFailure):
            raise BarrierTimeout(reply.message, reply.missing)
        assert isinstance(reply, Passed)
        return reply.variants


def no_coordinator(call: str) -> UsageError:
    return UsageError(f"{call} needs a coordinator. Start the script with meshrun.")


def _as_json(name: str, value: Any) -> bytes:
    try:
        data = json.dumps(value).encode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"the value for {name!r} must be JSON: {error}.") from None
    if len(data) > MAX_VALUE_BYTES:
        raise UsageError(
            f"the value for {name!r} has {len(data)} bytes; the limit is {MAX_VALUE_BYTES}."
        )
    return data


def _show_keys(value: Any) -> bytes:
    """Names and hashes, never values, in as much detail as fits."""
    for depth in (64, 3, 2, 1, 0):
        shown = zlib.compress(json.dumps(key_hashes(value, depth)).encode())
        if len(shown) <= _MOST_KEY_BYTES:
            break
    return shown


def _disagreement(
    name: str, sides: Sequence[Variant], tables: list[dict[str, str]]
) -> Disagreement:
    paths = sorted(set().union(*tables))
    keys = [path for path in paths if path and len({table.get(path) for table in tables}) > 1]
    most, *others = sides
    minority = sorted(rank for side in others for rank in side.ranks)
    where = f" in {listed([one_line(key) for key in keys])}" if keys else ""
    usual = named_ranks(most.ranks) if most.count == len(most.ranks) else f"{most.count} ranks"
    verb = "differs" if len(minority) == 1 else "differ"
    message = f"ranks disagree on {name!r}: {named_ranks(minority)} {verb} from {usual}{where}."
    return Disagreement(message, minority, keys)
