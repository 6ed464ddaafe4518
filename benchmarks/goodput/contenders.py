"""How each launcher is run. Its services start on the head machine, before the clock does."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.support.harness import BIN, ROOT

WORKERS, PEERS = Path(__file__).parent / "workers", ROOT / "build/peers"
PORT = 29400
SHAPE = ("--nproc-per-node=1", "--max-restarts=9")


class Contender(NamedTuple):
    # It gets the lab, the head and the first host, and returns what gives each host its command.
    set_up: Callable
    script: str
    # "sharded" is FSDP2, and "replicated" is DDP.
    work: str = "sharded"
    # With none, a lost host's replacement is started at the very moment of the loss.
    spares: int = 1
    # For one that finds hangs by itself.
    collective_timeout: float | None = None

    @property
    def needs_peers(self):
        return self.set_up not in (meshrun, torchrun, no_launcher)


def meshrun(lab, head, first):
    lab.address = head.at(PORT)
    lab.serve(inside=head)
    flags = (f"--coordinator={lab.address}", "--nnodes=2", "--hang-timeout=auto", *SHAPE)
    return lambda number: (BIN / "meshrun", *flags)


def no_launcher(lab, head, first):
    world = (f"MASTER_ADDR={first.address}", "WORLD_SIZE=2")
    return lambda number: ("env", *world, f"RANK={number}", BIN / "python")


def c10d(first, number):
    hosting = f"--rdzv-conf=is_host={int(number == 0)}"
    return "--rdzv-backend=c10d", f"--rdzv-endpoint={first.at(PORT)}", hosting


def torchrun(lab, head, first):
    # With its default of sharing the rendezvous store, torchrun doesn't recover from a crash.
    command = ("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", BIN / "torchrun", "--nnodes=2")
    return lambda number: (*command, *c10d(first, number), *SHAPE)


def ft_launcher(lab, head, first):
    """A rank that is killed never comes back, so it gets a spare host for each of those faults."""
    command = (BIN / "python", PEERS / "bin/ft_launcher", "--nnodes=2:4", *SHAPE)
    settings = ("--ft-restart-policy=min-healthy", "--ft-enable-nic-monitor=false")
    return lambda number: (*command, *c10d(first, number), *settings)


def dlrover(lab, head, first):
    master = ("-m", "dlrover.python.master.main", "--platform=local", "--job_name=job")
    variables = {"DLROVER_MASTER_SERVICE_TYPE": "grpc"}
    serving = lab.python(*master, f"--port={PORT}", "--node_num=2", env=variables, inside=head)
    serving.wait_for("server started")

    def command(number):
        place = (f"NODE_RANK={min(number, 1)}", f"NODE_ID={number}", "NODE_NUM=2")
        # The name keeps the hosts' sockets apart.
        job = (f"DLROVER_MASTER_ADDR={head.at(PORT)}", f"ELASTIC_JOB_NAME=job{number}")
        launcher = (BIN / "python", PEERS / "bin/dlrover-run", "--nnodes=2", *SHAPE)
        own_memory = ("sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh")
        return *own_memory, "env", *place, *job, *launcher

    return command


def torchft(lab, head, first):
    quickly = ("--join_timeout_ms=100", "--quorum_tick_ms=10", "--heartbeat_timeout_ms=500")
    lighthouse = (PEERS / "bin/torchft_lighthouse", f"--bind={head.at(PORT)}", "--min_replicas=1")
    lab.start(BIN / "python", *lighthouse, *quickly, inside=head).wait_for("Lighthouse listening")
    command = ("env", f"TORCHFT_LIGHTHOUSE=http://{head.at(PORT)}", BIN / "torchrun")
    return lambda number: (*command, "--standalone", *SHAPE)


CONTENDERS = {
    "the floor": Contender(no_launcher, "floor.py", spares=0),
    "meshrun, snapshots": Contender(meshrun, "snapshots.py", collective_timeout=1800),
    "meshrun, torchrun's script": Contender(meshrun, "checkpoints.py", collective_timeout=1800),
    # After a crash, a waiting spare and its hosts take turns to restart each other, without end.
    "torchrun": Contender(torchrun, "checkpoints.py", spares=0),
    "ft_launcher": Contender(ft_launcher, "in_process.py", spares=2),
    "meshrun, snapshots, DDP": Contender(meshrun, "snapshots.py", "replicated", 1, 1800),
    "torchft, DDP": Contender(torchft, "replicas.py", "replicated"),
    "DLRover, DDP": Contender(dlrover, "flash_checkpoints.py", "replicated", spares=0),
}
