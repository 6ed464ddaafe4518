"""The least that a launcher can do on one host: import torch once, and fork.

python floor.py HOST_RANK WORKERS SCRIPT [ARGS...]
"""

import gc
import os
import runpy
import signal
import socket
import sys

host, workers = map(int, sys.argv[1:3])
del sys.argv[:3]
where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
listener = socket.create_server(where) if host == 0 else None

gc.disable()
import torch.distributed  # noqa: E402

gc.freeze()
gc.enable()

for local_rank in range(workers):
    if os.fork() == 0:
        os.environ["RANK"] = str(host * workers + local_rank)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
if listener:
    store = torch.distributed.TCPStore(
        *where, is_master=True, wait_for_workers=False, master_listen_fd=listener.fileno()
    )
signal.pause()
