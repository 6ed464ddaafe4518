"""The least that gRPC costs: the coordinator's messages to `scale`'s hosts, all encoded ahead.

It decodes nothing, stores nothing and plans nothing. python bare_server.py ADDRESS HOSTS
"""

import asyncio
import sys
from collections import Counter

import grpc

from meshcoord_common.rpc.credentials import find_token
from meshcoord_common.rpc.transport import keepalive_options
from meshcoord_coordinator.rpc.agent_service import NAME
from meshcoord_coordinator.rpc.auth import TokenInterceptor
from meshcoord_coordinator.rpc.server import OPTIONS
from meshcoord_coordinator.serve import tune_for_many_hosts
from meshcoord_protocol import agent as wire
from meshcoord_protocol.codec import to_bytes
from meshcoord_protocol.failure import Failure, FailureKind, Ranks, Verdict
from meshcoord_protocol.job import Assignment, Mode, Rendezvous, Variant
from meshcoord_protocol.limits import HOST_TIMEOUT
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.snapshots import Copying, Endpoint, Peer
from meshcoord_protocol.v1.agent_pb2 import AgentMessage

HERE = "127.0.0.1"
# A message's first byte is the tag of its body.
KINDS = {field.number << 3 | 2: field.name for field in AgentMessage.DESCRIPTOR.fields}


def encoded(order):
    return to_bytes(wire.CoordinatorMessage(order))


def script(hosts):
    """By a kind of message and how many of those have come: what each host is then sent."""
    mesh, rendezvous = Mesh.parse(f"dp={hosts},tp=8"), Rendezvous(HERE, 1, True)

    def starts(generation, after=None):
        places = ((generation, mesh, Mode.PER_DEVICE, n, hosts, 8 * n, 8) for n in range(hosts))
        shares = (Assignment(*each, HERE, rendezvous, 0, tuple(range(8))) for each in places)
        return [encoded(wire.Start(share, after)) for share in shares]

    def to_all(order):
        return [encoded(order)] * hosts

    peer = Peer("node0000", Endpoint(HERE, 1, b"s" * 32))
    agreed = Variant(b"f" * 64, 8 * hosts, (0,))
    cause = Failure(0, FailureKind.EXIT, "node0000", 0, "code 1", 1, output=("x" * 80,) * 20)
    verdict = Verdict(cause, stopped=Ranks(8 * hosts, tuple(range(64))))
    return {
        ("join", hosts): starts(0),
        ("holdings", 1): to_all(Copying(0, HERE)),
        ("holdings", hosts): to_all(Copying(0, HERE, (peer,))),
        ("barrier", hosts): to_all(wire.BarrierResult(0, 1, 1)),
        ("barrier", 2 * hosts): to_all(wire.BarrierResult(0, 2, 2, (), (agreed,))),
        # Each host has said that it runs, and has sent its reports. The next is the failure.
        ("status", 2 * hosts + 1): to_all(wire.Halt(0, wire.Urgency.PROMPT)),
        ("status", 3 * hosts + 1): starts(1, verdict),
    }


async def serve(address, answers):
    heard, outboxes = Counter(), []
    leader, welcome = encoded(wire.Leader(1)), encoded(wire.Welcome("run", "node0000", 1))

    async def listen(context):
        while (message := await context.read()) is not grpc.aio.EOF:
            heard[kind := KINDS[message[0]]] += 1
            for outbox, order in zip(outboxes, answers.get((kind, heard[kind]), ()), strict=False):
                outbox.put_nowait(order)

    async def attach(_, context):
        await context.read()
        await context.write(leader)
        outboxes.append(outbox := asyncio.Queue())
        outbox.put_nowait(welcome)
        listening = asyncio.create_task(listen(context))
        while not listening.done():
            await context.write(await outbox.get())

    server = grpc.aio.server(
        interceptors=[TokenInterceptor(find_token())],
        options=OPTIONS + keepalive_options(HOST_TIMEOUT / 2),
    )
    methods = {"Attach": grpc.stream_stream_rpc_method_handler(attach)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(NAME, methods)])
    server.add_insecure_port(address)
    await server.start()
    print("listening")
    await server.wait_for_termination()


if __name__ == "__main__":
    answers = script(int(sys.argv[2]))
    tune_for_many_hosts()
    asyncio.run(serve(sys.argv[1], answers))
