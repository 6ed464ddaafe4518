"""Launch and recovery of a JAX job. JAX has no launcher, so the peer is our cold start."""

import signal

from trials import HOSTS, compare, meshrun

if __name__ == "__main__":
    launchers = {
        "--no-warm": lambda scratch: meshrun(scratch, "--mode=spmd", "--no-warm"),
        "meshrun": lambda scratch: meshrun(scratch, "--mode=spmd"),
    }
    faults = {"crash": signal.SIGKILL, "exception": signal.SIGUSR1}
    compare(launchers, "jax_worker.py", HOSTS, faults)
