"""The same for Flax and optax, with donated buffers. Its second argument is a step's seconds."""

import hashlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy
import optax
from flax.training.train_state import TrainState
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import meshcoord
from common import Loader, train

WORDS, WIDTH = 263, 96


class Model(nn.Module):
    @nn.compact
    def __call__(self, words):
        embed = nn.Embed(WORDS, WIDTH)
        x = nn.Dropout(0.2, deterministic=False)(embed(words))
        return embed.attend(x + nn.Dense(WIDTH, param_dtype=jnp.bfloat16)(x))


def sharding_for(leaf):
    return NamedSharding(mesh, PartitionSpec(None, "dp") if leaf.ndim == 2 else PartitionSpec())


def create():
    key = jax.random.key(0)
    params = Model().init(key, jnp.zeros(1, int))
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-3, 50))
    return TrainState.create(apply_fn=Model().apply, params=params, tx=optimizer), key


def update(trained, key, sample):
    key, dropout = jax.random.split(key)
    words = jax.random.randint(jax.random.key(sample), (17,), 0, WORDS)

    def loss(params):
        logits = trained.apply_fn(params, words[:-1], rngs={"dropout": dropout})
        return optax.softmax_cross_entropy_with_integer_labels(logits, words[1:]).mean()

    trained = trained.apply_gradients(grads=jax.grad(loss)(trained.params))
    return placed((trained, key))


def placed(tree):
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, sharding_for(jnp.asarray(x))), tree
    )


def take_step(state):
    trained, key = jitted_update(state["train"], state["key"], next(state["loader"]))
    return {**state, "train": jax.block_until_ready(trained), "key": key}


def digest(state):
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves((state["train"], jax.random.key_data(state["key"]))):
        hashed.update(numpy.asarray(multihost_utils.process_allgather(leaf, tiled=True)).tobytes())
    return hashed.hexdigest()


with meshcoord.init() as session:
    mesh = Mesh(session.mesh.devices, session.mesh.axis_names)
    jitted_update = jax.jit(update, donate_argnums=(0, 1))
    trained, key = jax.jit(lambda: placed(create()))()
    train(session, {"train": trained, "key": key, "loader": Loader(range(20))}, take_step, digest)
