"""Workers' questions about decided values, folded into one message for the host."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from meshcoord_protocol.agent import Recall
from meshcoord_protocol.job import Decided


class Recaller:
    def __init__(self, send: Callable[[Recall], None]) -> None:
        self._send = send
        self._asked: dict[str, asyncio.Future[Decided]] = {}

    async def recall(self, name: str, timeout: float) -> Decided:
        if name not in self._asked:
            self._asked[name] = asyncio.get_running_loop().create_future()
            self.repeat()
        answer = self._asked[name]
        await asyncio.wait([answer], timeout=timeout)
        if not answer.done():
            return Decided(name, refusal=f"the coordinator did not answer in {timeout:g} s")
        return answer.result()

    def hear(self, answer: Decided) -> None:
        if waiting := self._asked.pop(answer.name, None):
            waiting.set_result(answer)

    def repeat(self) -> None:
        if self._asked:
            self._send(Recall(tuple(self._asked)))
