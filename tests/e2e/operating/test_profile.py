"""`coordinator profile`, on a job that trains on."""

import json

import pytest

pytestmark = pytest.mark.faults

TRAINS = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train_until(cue, pause=0.01):
        print("until", cue, flush=True)
        while True:
            model(torch.ones(4)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad(), time.sleep(pause)
            if torch.autograd._profiler_enabled():
                print("profiled until", cue, flush=True)
            dist.all_reduce(has_come := torch.tensor(int(os.path.exists(cue))))
            if has_come:
                return

    train_until("warm-up")
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)):
        train_until("slow")
    train_until("record", 1)
    with torch.profiler.profile() as its_own:
        torch.ones(2).cumsum(0)
    assert "aten::cumsum" in [event.name for event in its_own.events()]
    train_until("fork", 1)
    if not (child := os.fork()):
        os._exit(torch.autograd._profiler_enabled())
    assert os.waitpid(child, 0)[1] == 0
    train_until("finish", 1)
    dist.destroy_process_group()
"""


def test_a_rank_is_profiled_unless_the_script_profiles_itself_or_ends(lab):
    lab.serve()
    job = lab.agent("a", "--nproc-per-node", 2, lab.script(TRAINS), nnodes=1)
    job.wait_for("until warm-up")
    lab.ask("profile", "job", "--rank", 2).is_refused("from 0 to 1")
    lab.ask("profile", "job", "--steps", 0).is_refused("from 1 to 20")
    lab.ask("profile", "job", "--output", "no/trace.json").is_refused("can't write")
    lab.ask("profile", "job", "--rank", 1, "--steps", 4).exits(0)
    trace = json.loads((lab.folder / "job-rank1.json").read_text())
    names = [event["name"] for event in trace["traceEvents"]]
    assert names.count("DistributedDataParallel.forward") == 4
    assert "gloo:all_reduce" in names
    assert trace["distributedInfo"]["rank"] == 1

    lab.cue("warm-up"), job.wait_for("until slow")
    lab.ask("profile", "job").is_refused("using torch's profiler itself")
    lab.cue("slow"), job.wait_for("until record")
    ours = lab.ask("profile", "job", "--steps", 20)
    job.wait_for("profiled until record"), lab.cue("record")
    ours.is_refused("using torch's profiler itself")

    ours = lab.ask("profile", "job", "--steps", 20)
    job.wait_for("profiled until fork"), lab.cue("fork")
    ours.is_refused("has forked")

    ours = lab.ask("profile", "job", "--steps", 20)
    job.wait_for("profiled until finish"), lab.cue("finish")
    ours.is_refused("no profile of rank 0")
    job.exits(0)
    assert lab.status()["generation"] == 0
    lab.ask("profile", "job").is_refused("is succeeded")


@pytest.mark.parametrize(
    ("timeout", "why"), [("auto", "outside of the main thread"), (119, "could take for a hang")]
)
def test_a_profile_that_could_harm_the_job_is_refused(lab, timeout, why):
    script = """
        import os, threading, time, torch
        def train():
            optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
            while not os.path.exists("finish"):
                time.sleep(0.05), optimizer.step(), print("stepped")
        threading.Thread(target=train).start()
    """
    lab.serve()
    job = lab.agent("a", "--hang-timeout", timeout, lab.script(script), nnodes=1)
    job.wait_for("stepped")
    lab.ask("profile", "job").is_refused(why)
    lab.cue("finish")
    job.exits(0)
