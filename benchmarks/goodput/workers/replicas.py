"""torchft: each host is a replica that trains on alone, and a new one gets its state from it.

A step is counted for every two batches, since a replica that is alone does half of a step's work.
"""

import faulthandler
import os

import torchft
import training

model = training.Transformer()
plain = training.optimizer_for(model)


def load(state):
    model.load_state_dict(state["model"])
    plain.load_state_dict(state["optimizer"])


manager = torchft.Manager(
    torchft.ProcessGroupGloo(training.HANG_TIMEOUT),
    load,
    lambda: {"model": model.state_dict(), "optimizer": plain.state_dict()},
    min_replica_size=1,
    timeout=training.HANG_TIMEOUT,
    replica_id=f"host{os.environ['HOST']}",
    init_sync=False,
)
replicated = torchft.DistributedDataParallel(manager, model)
optimizer = torchft.Optimizer(manager, plain)
while manager.batches_committed() < 2 * training.STEPS:
    # Nothing of torchft's ends a replica that hangs.
    faulthandler.dump_traceback_later(training.HANG_TIMEOUT.total_seconds() + 1, exit=True)
    optimizer.zero_grad()
    cpu_seconds = training.compute(replicated, manager.batches_committed())
    optimizer.step()
    training.note(manager.batches_committed() // 2, cpu_seconds)
