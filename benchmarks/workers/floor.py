"""The least that a launcher can do on one host: import torch once, and fork.

On SIGUSR1 it kills its workers, and forks new ones. python floor.py HOST WORKERS SCRIPT [ARGS...]
"""

import gc
import itertools
import os
import runpy
import signal
import socket
import sys

host, workers = map(int, sys.argv[1:3])
del sys.argv[:3]
address, ports = os.environ["MASTER_ADDR"], os.environ["MASTER_PORTS"].split()
listeners = [socket.create_server((address, int(port))) for port in ports if host == 0]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

gc.disable()
import torch.distributed  # noqa: E402

gc.freeze()
gc.enable()


def serve_store(port, listener):
    settings = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.fileno()}
    _store = torch.distributed.TCPStore(address, int(port), **settings)
    signal.pause()


def work(port, local_rank):
    os.environ.update(MASTER_PORT=port, RANK=str(host * workers + local_rank))
    runpy.run_path(sys.argv[0], run_name="__main__")


def fork(function, *arguments):
    if not (pid := os.fork()):
        function(*arguments)
        sys.exit()
    return pid


for port, listener in itertools.zip_longest(ports, listeners):
    children = [fork(serve_store, port, listener)] if listener else []
    children += [fork(work, port, local_rank) for local_rank in range(workers)]
    signal.sigwait([signal.SIGUSR1])
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    for pid in children:
        os.waitpid(pid, 0)
