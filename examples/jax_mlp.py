"""Train a JAX network to predict the next byte of Python's own source, in either mode.

meshrun --devices-per-host 4 --mesh dp=2,tp=2 jax_mlp.py
"""

import argparse
import inspect

import jax
import numpy
from jax import numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

import meshcoord

CONTEXT, WIDTH, BATCH, STEPS = 4, 128, 256, 300
TEXT = numpy.frombuffer(inspect.getsource(argparse).encode(), numpy.uint8).astype(numpy.int32)


def loss_of(weights, text):
    embedding, head = weights
    hidden = jax.nn.relu(embedding[text[:, :-1] + 256 * jnp.arange(CONTEXT)].sum(axis=1))
    return -jnp.take_along_axis(jax.nn.log_softmax(hidden @ head), text[:, -1:], axis=1).mean()


@jax.jit
def train_step(weights, text):
    loss, gradients = jax.value_and_grad(loss_of)(weights, text)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), loss


with meshcoord.init() as session:

    def shard(array, *axes):
        """Every worker makes the same array, and keeps its own devices' parts."""
        spec = PartitionSpec(*(axis if axis in session.coords else None for axis in axes))
        sharding = NamedSharding(session.mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    random = numpy.random.default_rng(0)
    weights = (
        shard(random.normal(0, 0.1, (CONTEXT * 256, WIDTH)), None, "tp"),
        shard(random.normal(0, 0.1, (WIDTH, 256)), "tp", None),
    )
    for step in range(STEPS + 1):
        starts = random.integers(len(TEXT) - CONTEXT, size=(BATCH, 1))
        weights, loss = train_step(weights, shard(TEXT[starts + numpy.arange(CONTEXT + 1)], "dp"))
        loss.block_until_ready()
        if step % 50 == 0 and session.rank == 0:
            print(f"step {step:3}  loss {loss:.4f}")
