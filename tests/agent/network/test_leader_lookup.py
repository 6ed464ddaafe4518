"""How often an agent calls a coordinator that accepts connections, and is too busy to greet."""

import asyncio
from functools import partial

from meshcoord_agent.connection.leader_lookup import Coordinators, LeaderLookup
from meshcoord_protocol.address import Address
from meshcoord_protocol.job import JobSpec
from meshcoord_protocol.mesh import Mesh


def test_a_large_jobs_host_calls_once_while_a_small_jobs_tries_again_and_again():
    async def main():
        calls, searches, servers = {2: asyncio.Queue(), 16384: asyncio.Queue()}, [], []
        for hosts, queue in calls.items():
            accept = partial(lambda queue, _, writer: queue.put_nowait(writer), queue)
            servers.append(server := await asyncio.start_server(accept, "127.0.0.1", 0))
            address = Address(*server.sockets[0].getsockname())
            spec = JobSpec(hosts, Mesh.parse("dp=-1"))
            lookup = LeaderLookup(Coordinators([address], lambda: None), spec)
            searches.append(asyncio.create_task(lookup.find(known_term=1, on_error=print)))
        held = [await calls[hosts].get() for hosts in (16384, 2, 2, 2, 2)]
        further_calls = calls[16384].qsize()
        for search in searches:
            search.cancel()
        await asyncio.wait(searches)
        for each in (*held, *servers):
            each.close()
        return further_calls

    assert asyncio.run(main()) == 0
