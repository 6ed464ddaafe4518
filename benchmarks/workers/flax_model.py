"""A Flax script with Optax and Orbax, which initializes its model and then resumes."""

import os
import sys
import time

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec


def main():
    jax.distributed.initialize()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    everywhere, by_row = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("data",)))
    model, optimizer = nn.Dense(8), optax.adam(1e-3)

    def new_state():
        weights = model.init(jax.random.key(0), np.ones((1, 8)))
        return {"weights": weights, "moments": optimizer.init(weights)}

    @jax.jit
    def train(state, batch):
        gradients = jax.grad(lambda w: ((model.apply(w, batch) - batch) ** 2).mean())(
            state["weights"]
        )
        updates, moments = optimizer.update(gradients, state["moments"])
        return {"weights": optax.apply_updates(state["weights"], updates), "moments": moments}

    initialize = jax.jit(new_state, out_shardings=everywhere)
    checkpoints = ocp.CheckpointManager(os.path.abspath("checkpoints"))
    state = initialize()
    if done := checkpoints.latest_step() or 0:
        state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
    for step in range(done + 1, 10**7):
        rows = np.random.default_rng(step).random((2, 8), np.float32)
        state = train(state, jax.make_array_from_process_local_data(by_row, rows))
        jax.block_until_ready(state)
        with open(sys.argv[1], "a") as log:
            log.write(f"{time.monotonic()} {jax.process_index()} {os.getpid()}\n")
        if step == 10:
            checkpoints.save(step, args=ocp.args.StandardSave(state))


if __name__ == "__main__":
    main()
