"""NVIDIA's in-process restart: ranks that survive call `main` again, with a spare if need be."""

import os
from datetime import timedelta

import checkpoints
import training
from nvidia_resiliency_ext import inprocess
from nvidia_resiliency_ext.inprocess import rank_assignment

OFTEN = timedelta(seconds=0.1)


@inprocess.Wrapper(
    rank_assignment=inprocess.Compose(
        rank_assignment.MaxActiveWorldSize(2), rank_assignment.FillGaps()
    ),
    monitor_thread_interval=OFTEN,
    monitor_process_interval=OFTEN,
    progress_watchdog_interval=OFTEN,
    last_call_wait=OFTEN,
    heartbeat_interval=5 * OFTEN,
    heartbeat_timeout=20 * OFTEN,
    soft_timeout=training.HANG_TIMEOUT,
    hard_timeout=2 * training.HANG_TIMEOUT,
)
def main(call: inprocess.CallWrapper = None):
    os.environ["MASTER_PORT"] = str(29600 + call.iteration)
    checkpoints.main(after_step=call.ping)


main()
