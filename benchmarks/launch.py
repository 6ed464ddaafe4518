"""Launch and crash recovery of a torch job, under torchrun and under meshrun."""

import contextlib
import signal
import socket

from trials import BIN, DEVICES, HOSTS, SHAPE, compare, meshrun


@contextlib.contextmanager
def torchrun(scratch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    # With its default of sharing the rendezvous store, torchrun doesn't recover from the crash.
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    yield [BIN / "torchrun", *flags, f"--log-dir={scratch}", *SHAPE], variables


if __name__ == "__main__":
    launchers = {"torchrun": torchrun, "meshrun": meshrun}
    compare(launchers, "torch_worker.py", HOSTS * DEVICES, {"crash": signal.SIGKILL})
