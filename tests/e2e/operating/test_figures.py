"""Steps, as `status` counts them, when no sample could have caught them."""

import signal

import pytest

pytestmark = pytest.mark.faults

SCRIPT = """
    import cues, meshcoord
    session = meshcoord.init(groups=False)
    for step in range(1, 301):
        session.step(step)
        if step == 8 and not session.generation:
            cues.wait("go on")
        assert session.generation or step != {fails_at}
    print("done")
"""


@pytest.mark.frameworks(False)
@pytest.mark.parametrize(("fails_at", "lost"), [(157, 157), (None, 0)])
def test_steps_that_were_made_while_the_coordinator_was_down_count(lab, fails_at, lost):
    coordinator = lab.serve()
    script = lab.script(SCRIPT.format(fails_at=fails_at))
    agent = lab.agent("a", "--no-warm", "--max-restarts", 1, script, nnodes=1)
    lab.status(until=lambda status: status["progress"] and status["progress"]["step"] == 8)
    coordinator.signal(signal.SIGKILL)
    lab.cue("go on")
    agent.wait_for("The workers have ended")
    lab.serve()
    agent.exits(0)
    assert (lab.status()["progress"]["step"], lab.status()["lost"]["steps"]) == (300, lost)


@pytest.mark.frameworks(False)
@pytest.mark.parametrize(
    "step", ["session.step()", *(f"step % {n} or session.step(step)" for n in (10, 30))]
)
def test_steps_lost_are_unknown_if_the_script_does_not_number_each(lab, step):
    script = lab.script(f"""
        import meshcoord
        session = meshcoord.init(groups=False)
        for step in range(41 if session.generation else 1, 61):
            {step}
            assert session.generation or step != 47
    """)
    lab.serve()
    lab.agent("a", "--max-restarts", 1, script, nnodes=1).exits(0)
    assert "at most" in lab.status()["lost"]["text"]["goodput"]


@pytest.mark.parametrize("step", ["session.step()", "optimizer.step()"])
def test_steps_that_the_script_does_not_number_go_on_from_a_restored_one(lab, step):
    script = lab.script(f"""
        import torch, meshcoord
        session = meshcoord.init(groups=False)
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        {step} if session.restore({{}}) else session.snapshot(29, {{}})
        raise ValueError
    """)
    lab.serve()
    lab.agent("a", "--max-restarts", 1, script, nnodes=1).exits(1)
    assert lab.status()["progress"]["step"] == 30


@pytest.mark.frameworks(False)
@pytest.mark.parametrize(("resumes_at", "lost"), [(11, 0), (101, None)])
def test_a_step_may_be_saved_before_it_is_counted_but_a_jump_tells_nothing(lab, resumes_at, lost):
    script = lab.script(f"""
        import meshcoord
        session = meshcoord.init(groups=False)
        for step in range({resumes_at} if session.generation else 1, 110):
            assert step != 10
            session.step(step)
    """)
    lab.serve()
    lab.agent("a", "--max-restarts", 1, script, nnodes=1).exits(0)
    assert lab.status()["lost"]["steps"] == lost
