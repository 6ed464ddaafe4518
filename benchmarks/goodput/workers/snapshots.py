"""meshcoord's snapshots, at an interval."""

import os

import training

import meshcoord

INTERVAL = int(os.environ["SNAPSHOT_INTERVAL"])

model, optimizer = training.build()
session, state = meshcoord.init(), {"model": model, "optimizer": optimizer}


def save(step):
    if step % INTERVAL == 0:
        session.snapshot(step, state, wait=False)


done = kept.step if (kept := session.restore(state)) else 0
training.train(model, optimizer, done, save, is_queued=True)
