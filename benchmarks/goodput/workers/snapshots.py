"""meshcoord's snapshots, at every step."""

import training

import meshcoord

model, optimizer = training.build()
session, state = meshcoord.init(), {"model": model, "optimizer": optimizer}
done = kept.step if (kept := session.restore(state)) else 0
training.train(model, optimizer, done, lambda step: session.snapshot(step, state))
