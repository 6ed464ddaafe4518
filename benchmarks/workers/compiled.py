"""A compiled model of four blocks, in torch or JAX. It tells the seconds of its first step."""

import os
import sys
import time

import cues

if sys.argv[1] == "torch":
    import torch
    from torch import nn

    blocks = (nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(4))
    model = torch.compile(nn.Sequential(*blocks))
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(torch.ones(2, 16, 64)).square().mean().backward()
        optimizer.step()

else:
    import jax

    def loss(weights, x):
        for weight in weights:
            x = jax.nn.standardize(x + jax.nn.softmax(x @ weight @ x.T) @ jax.nn.gelu(x @ weight))
        return (x**2).mean()

    update, ones = jax.jit(jax.grad(loss)), jax.numpy.ones((64, 64))

    def step():
        jax.block_until_ready(update([ones] * 24, ones))


began = time.monotonic()
step()
cues.tell(seconds=time.monotonic() - began, pid=os.getpid())
while True:
    step(), time.sleep(0.2)
