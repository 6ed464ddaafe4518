"""The least that gRPC costs: a server that reads no Join, stores nothing and plans nothing.

python bare_server.py ADDRESS HOSTS
"""

import asyncio
import sys

import grpc

from meshcoord_coordinator.rpc.agent_service import NAME
from meshcoord_coordinator.rpc.server import OPTIONS
from meshcoord_coordinator.serve import tune_for_many_hosts
from meshcoord_protocol.agent import CoordinatorMessage, Start, Welcome
from meshcoord_protocol.codec import to_bytes
from meshcoord_protocol.job import Assignment, Mode, Rendezvous
from meshcoord_protocol.mesh import DEFAULT_MESH

SHARE = Assignment(0, DEFAULT_MESH, Mode.SPMD, 0, 1, 0, 1, "", Rendezvous("", 1, True), 0)
WELCOME, START = (to_bytes(CoordinatorMessage(o)) for o in (Welcome("r", "h", 1), Start(SHARE)))


async def serve(address, missing):
    all_have_joined = asyncio.Event()

    async def attach(_, context):
        nonlocal missing
        await context.read()
        await context.write(WELCOME)
        if not (missing := missing - 1):
            all_have_joined.set()
        await all_have_joined.wait()
        await context.write(START)
        while await context.read() is not grpc.aio.EOF:
            pass

    server = grpc.aio.server(options=OPTIONS)
    methods = {"Attach": grpc.stream_stream_rpc_method_handler(attach)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(NAME, methods)])
    server.add_insecure_port(address)
    await server.start()
    print("listening")
    await server.wait_for_termination()


if __name__ == "__main__":
    tune_for_many_hosts()
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
