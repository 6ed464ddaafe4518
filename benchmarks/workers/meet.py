"""Fork a process for each host, let all meet at once, and print how long the last one took.

python -m benchmarks.workers.meet c10d|meshcoord HOSTS ADDRESS
"""

import asyncio
import multiprocessing
import sys
import time


def c10d():
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    def meet(number):
        # With the default of 5 s, hosts that wait their turn for a core are dropped as dead.
        settings = {"local_addr": "127.0.0.1", "is_host": False, "keep_alive_interval": 300}
        given = RendezvousParameters("c10d", address, "job", hosts, hosts, **settings)
        handler = registry.get_rendezvous_handler(given)
        handler.next_rendezvous()
        finish()

    return meet


def meshcoord():
    from tests.support.swarm import Swarm

    async def meet(number):
        swarm = Swarm(address, hosts, [number])
        await swarm.join()
        await swarm.all_have("generation 0")
        await asyncio.to_thread(finish)

    return lambda number: asyncio.run(meet(number))


def finish():
    ends.put(time.monotonic())
    time.sleep(300)  # The others may still need us.


def host(meet, number):
    ready.wait()
    meet(number)


if __name__ == "__main__":
    way, hosts, address = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    forking = multiprocessing.get_context("fork")
    ready, ends = forking.Barrier(hosts + 1), forking.Queue()
    meet = {"c10d": c10d, "meshcoord": meshcoord}[way]()
    for number in range(hosts):
        forking.Process(target=host, args=(meet, number), daemon=True).start()
    if way == "c10d":  # Its server is up before the clock starts, as our coordinator is.
        from torch.distributed import TCPStore

        ip, port = address.split(":")
        store = TCPStore(ip, int(port), is_master=True, wait_for_workers=False)
    ready.wait()
    began = time.monotonic()
    print("seconds", max(ends.get(timeout=80) for _ in range(hosts)) - began)
