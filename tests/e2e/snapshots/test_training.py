"""Real data-parallel training through poison, crashes, a lost host and a resize."""

import signal

import pytest

from tests.support.harness import LONG_LAST_CALL

pytestmark = [pytest.mark.faults, pytest.mark.torch]

# Its gradients are whole numbers, whose sums are exact on any number of ranks.
SCRIPT = """
    import hashlib, os, sys, time, cues, meshcoord, torch
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def once(fault):
        is_due = fault in sys.argv and not os.path.exists(f"{fault}-done")
        session.barrier()
        return is_due and not open(f"{fault}-done", "w").close()

    session = meshcoord.init()
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    kept = session.restore(state)
    cues.tell(start=kept and kept.step, ranks=session.world_size)
    for step in range(kept.step + 1 if kept else 1, 41):
        batch = torch.randint(-9, 9, (4, 16), generator=torch.Generator().manual_seed(step))
        gradient = batch[session.rank :: session.world_size].sum(0).float()
        if once(f"nan-{step}") and session.rank == 1:
            gradient[0] = torch.nan
        torch.distributed.all_reduce(gradient)
        for parameter in model.parameters():
            parameter.grad = gradient[: parameter.numel()].view_as(parameter).clone()
        optimizer.step(), scheduler.step()
        session.snapshot(step, state)
        if step % 10 == 0 and session.rank == 1 and model[0].weight.isnan().any():
            raise FloatingPointError("the weights have NaN")
        if once(f"crash-{step}") and session.rank == 0:
            os._exit(1)
        if once(f"pause-{step}"):
            time.sleep(600)
        session.step(step)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    cues.tell(end=hashlib.sha256(weights.numpy()).hexdigest())
"""


def test_zero_ends_as_if_undisturbed_after_a_crash_a_nan_and_a_lost_host_that_shrinks_it(lab):
    script = lab.script(SCRIPT)
    expected = lab.meshrun(script).exits(0).facts[-1]["end"]

    lab.serve("--host-timeout", 2)
    command = ("--max-restarts", 3, LONG_LAST_CALL, script, "crash-5", "nan-23", "pause-35")
    a, b = lab.agents(*command, nnodes="1:2")
    lab.status(until=lambda status: (status["snapshot"] or {}).get("copied_step") == 35)
    b.signal_all(signal.SIGKILL)

    *starts, end = a.exits(0).facts
    assert [(each["start"], each["ranks"]) for each in starts] == [
        (None, 2),
        (5, 2),
        (22, 2),
        (35, 1),
    ]
    assert end["end"] == expected
    assert "restored step 22 from each host's own memory, since at step 23 on rank" in a.err
