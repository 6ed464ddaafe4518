"""What watches a job must see what happens on the device, and must not disturb it."""

import json

import pytest

from tests.gpu.jobs import DEVICE, needs_gpu

pytestmark = pytest.mark.gpu

DDP = """
    import os, time, cues, torch, torch.distributed as dist
    DEVICE, RANK = os.environ["DEVICE"], int(os.environ["RANK"])
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(DEVICE))
    optimizer, one = torch.optim.SGD(model.parameters()), torch.ones(8, device=DEVICE)

    def train(batch=one):
        optimizer.zero_grad()
        (loss := model(batch).square().sum()).backward()
        optimizer.step()
        return loss
"""


def test_the_first_nan_is_named_and_no_overflow_is(jobs):
    script = """
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**127)
    scaler.scale(model(1e6 * one).square().mean()).backward()
    for step in range(1, 21):
        train(torch.nan * one if (RANK, step) == (1, 7) else one).item()
    dist.destroy_process_group()
    """
    jobs.run(DDP + script)
    found = jobs.lab.status()["non_finite"]
    assert (found["step"], found["ranks"]) == (7, [1])


@needs_gpu
def test_no_hook_waits_for_the_device(jobs):
    script = """
    for _ in range(20):
        train()
    torch.cuda.synchronize()
    torch.cuda._sleep(10**10)
    asleep = torch.cuda.current_stream().record_event()
    for _ in range(9):
        train()
    cues.tell(has_waited=asleep.query())
    torch.cuda.synchronize(), dist.destroy_process_group()
    """
    assert [told["has_waited"] for told in jobs.run(DDP + script)] == [False, False]


def test_a_profile_has_the_devices_kernels(jobs):
    script = """
    while True:
        train().item(), time.sleep(0.02), print("stepped", flush=True)
        dist.all_reduce(has_come := torch.tensor(int(os.path.exists("end")), device=DEVICE))
        if has_come:
            break
    dist.destroy_process_group()
    """
    agents = jobs.start(DDP + script)
    agents[1].wait_for("stepped", times=5)
    jobs.lab.ask("profile", "job", "--rank", 1, "--steps", 4).exits(0)
    jobs.lab.cue("end")
    for agent in agents:
        agent.exits(0)
    events = json.loads((jobs.lab.folder / "job-rank1.json").read_text())["traceEvents"]
    kernels = [event["name"] for event in events if event.get("cat") == "kernel"]
    assert any("nccl" in name for name in kernels) == (DEVICE == "cuda")


@needs_gpu
def test_a_step_is_captured_whichever_step_it_is(jobs):
    """Some steps are timed by events, and those are read in a later one."""
    script = """
    weight, graphs = torch.ones(8, device=DEVICE, requires_grad=True), []
    weight.grad = torch.ones_like(weight)
    captured = torch.optim.SGD([weight], lr=1)
    for steps in range(4, 12):
        for _ in range(steps):
            train()
        torch.cuda._sleep(10**8), train(), train()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            captured.step(), dist.all_reduce(weight.grad), captured.step(), dist.all_reduce(one)
        graphs.append(graph)
    graphs[0].replay()
    cues.tell(weight=weight[0].item())
    del graph, graphs
    dist.destroy_process_group()
    """
    agents = [agent.exits(0) for agent in jobs.start(DDP + script)]
    assert [told["weight"] for agent in agents for told in agent.facts] == [-2, -2]
    assert " is off" not in agents[0].err


@needs_gpu
@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_graph_is_captured_while_the_job_is_sampled(jobs, mode):
    """In either mode, another thread's question about a captured event spoils the capture."""
    script = f"""
    for _ in range(3):
        train()
    layer, total = torch.nn.Linear(8, 8, device=DEVICE), torch.zeros(8, device=DEVICE)
    optimizer = torch.optim.Adam(layer.parameters(), capturable=True)

    def step():
        layer(one).sum().backward(), optimizer.step()
        dist.all_reduce(total.add_(1))
        with dist._coalescing_manager():
            dist.all_reduce(total)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize(), step(), torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="{mode}"):
        step()
        print("capturing", flush=True), time.sleep(12)
    graph.replay()
    cues.tell(total=total[0].item())
    del graph
    dist.destroy_process_group()
    """
    agents = jobs.start(DDP + script)
    agents[1].wait_for("capturing")
    while not agents[1].facts and agents[1].popen.poll() is None:
        jobs.lab.ask("stacks", "job").popen.wait()
    assert [told["total"] for agent in agents for told in agent.exits(0).facts] == [20, 20]


def test_a_compiled_model_is_replayed_as_a_graph(jobs, patience):
    script = """
    from torch._dynamo.utils import counters
    model = torch.compile(model, mode="reduce-overhead")
    losses = [train().item() for _ in range(40)]
    skips, breaks = counters["inductor"]["cudagraph_skips"], len(counters["graph_break"])
    cues.tell(losses=losses, skips=skips, breaks=breaks)
    dist.destroy_process_group()
    """
    ours, theirs = jobs.start(DDP + script), jobs.launch_with_torchrun("train.py")
    assert [each.exits(0).facts for each in ours] == [each.exits(0).facts for each in theirs]
    assert ours[0].facts[0]["skips"] == 0


@needs_gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    ("away", "code"),
    [("torch.cuda._sleep(10**9), time.sleep(0.6)", 0), ("time.sleep(0.6)", 1)],
    ids=["runs kernels", "sleeps"],
)
def test_the_timeout_that_sets_itself_ends_only_a_rank_at_rest(lab, away, code):
    del lab.environment["CUDA_VISIBLE_DEVICES"]
    script = lab.script(f"""
        import time, meshcoord, torch
        s = meshcoord.init()
        torch.cuda._sleep(1), s.step(1), s.step(2)
        for _ in range(25):
            {away}
        s.step(3)
    """)
    said = lab.meshrun("--hang-timeout", "auto", script).exits(code).err
    assert ("no work that we can see" in said) == bool(code)
