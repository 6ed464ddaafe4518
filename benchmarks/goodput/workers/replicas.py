"""torchft: each host is a replica that trains on alone, and a new one gets its state from it.

A step is counted for every two batches, since a replica that is alone does half of a step's work.
"""

import os
import signal
import time

import torchft
import training
from torch.nn.utils import parameters_to_vector, vector_to_parameters

model = training.Transformer()
plain = training.optimizer_for(model)
# A spare waits with its imports made, and is told of a loss at the very moment.
while int(os.environ["HOST"]) >= 2 and not os.path.exists("lost host"):
    time.sleep(0.01)


def load(state):
    model.load_state_dict(state["model"])
    plain.load_state_dict(state["optimizer"])


def hang_until_timeout(*_):
    """Nothing of torchft's ends a replica that hangs, so it gets a watchdog that is never wrong."""
    time.sleep(training.HANG_TIMEOUT.total_seconds())
    os._exit(1)


signal.signal(signal.SIGUSR2, hang_until_timeout)
manager = torchft.Manager(
    torchft.ProcessGroupGloo(training.HANG_TIMEOUT),
    load,
    lambda: {"model": model.state_dict(), "optimizer": plain.state_dict()},
    min_replica_size=1,
    timeout=training.HANG_TIMEOUT,
    replica_id=f"host{os.environ['HOST']}",
    init_sync=False,
)
optimizer = torchft.Optimizer(manager, plain)
while manager.batches_committed() < 2 * training.STEPS:
    began = time.monotonic()
    optimizer.zero_grad()
    cpu_seconds = training.compute(model, manager.batches_committed())
    # Not through torchft's DistributedDataParallel, which fails an assertion when a peer dies.
    gradients = [parameter.grad for parameter in model.parameters()]
    manager.allreduce(flat := parameters_to_vector(gradients)).wait()
    vector_to_parameters(flat, gradients)
    optimizer.step()
    training.end_step(began)
    training.note(manager.batches_committed() // 2, cpu_seconds)
