"""Work of `init()` that is the same in every worker. Only the agent's template imports this."""

from meshcoord_protocol import codec
from meshcoord_protocol.job import Report
from meshcoord_protocol.worker import (
    Briefing,
    Delegation,
    Done,
    Hello,
    Meet,
    Met,
    WorkerReply,
    WorkerRequest,
)

codec.prepare(WorkerRequest, WorkerReply, Hello, Briefing, Meet, Delegation, Met, Report, Done)
