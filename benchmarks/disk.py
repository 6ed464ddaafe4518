"""Writing a snapshot of 1 GiB to disk, beside a plain write with fsync and dcp.async_save."""

from pathlib import Path

from benchmarks.figures import measure
from tests.support.harness import scratch_lab

WORKER = Path(__file__).parent / "workers/disk.py"


def while_training():
    with scratch_lab() as lab:
        lab.write("train.py", WORKER.read_text())
        flags = ("--snapshot-dir", "kept", "--snapshot-dir-every", 6, "--no-warm")
        [took] = lab.meshrun(*flags, "train.py").exits(0).facts
    return {
        "a write, GiB/s": 1 / took["write"],
        "  as a share of a plain write's rate": took["plain"] / took["write"],
        "  over dcp.async_save's rate": took["async_write"] / took["write"],
        "snapshot() blocks during a write, s": took["meanwhile"],
        "  over the time with no write": took["meanwhile"] / took["usual"],
        "  at the longest, s": took["longest"],
        "  over dcp.async_save": took["meanwhile"] / took["async_blocked"],
    }


if __name__ == "__main__":
    measure("disk", __doc__, {"64 tensors": while_training})
