"""What ends a stalled generation of an unmodified script, and whom its verdict names."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.faults

STEP = "torch.optim.SGD([one.clone().requires_grad_()]).step()"


def why(lab, job):
    with lab.client() as client:
        return client.why(job)


# Each has its ranks, its script, its cause's kind and rank, and what the verdict says.
DEADLOCKS = {
    "mismatch": (
        3,
        "dist.broadcast(one, 0) if RANK == 1 else dist.all_reduce(one)",
        ("hang", 1),
        "a deadlock; ranks differ in collective 1 on dp: broadcast by rank 1 on host a, at",
    ),
    "cycle": (
        3,
        "pair = dist.new_group([1, 2]); RANK == 2 and dist.barrier(pair); dist.all_reduce(one)",
        ("hang", 2),
        "ranks 0-1 wait in all_reduce 1 on dp for rank 2 .*; rank 2 waits in barrier 1 on the "
        "group of ranks 1-2 for rank 1",
    ),
    "gradients": (
        2,
        """
        model, other = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), dist.new_group()
        model(one).backward() if RANK else dist.barrier(other)
        """,
        ("hang", None),
        "rank 1 waits in all_reduce . on dp for rank 0",
    ),
    "functional": (
        2,
        """
        from torch.distributed._functional_collectives import all_reduce
        print(all_reduce(one, "sum", [dist.new_group(), dist.new_group()][RANK]) + 1)
        """,
        ("hang", None),
        "waits in all_reduce 1 on a new group of all ranks for rank",
    ),
    "idle-threads": (
        2,
        """
        import concurrent.futures
        batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
        (pool := concurrent.futures.ThreadPoolExecutor()).submit(int).result()
        processes = __import__("multiprocessing").Pool(1)
        (threads := __import__("multiprocessing.pool").pool.ThreadPool(2)).apply(int)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        if __import__("importlib.util").util.find_spec("tqdm"):
            bar = __import__("tqdm").tqdm(total=1)
        dist.all_gather_object([0, 0], 0) if RANK else dist.barrier()
        """,
        ("hang", None),
        "ranks differ in collective 1 on dp",
    ),
    "both-receive": (2, "dist.recv(one, 1 - RANK)", ("hang", None), "waits in recv 1 for rank"),
    # NCCL's peers don't notice, and its teardown keeps the process.
    "exited": (
        2,
        """
        fake_nccl.install(globals()), dist.new_group(backend=fake_nccl.NAME)
        RANK == 0 and dist.all_reduce(one)
        dist.destroy_process_group()
        """,
        ("exit", 1),
        "rank 0 waits in all_reduce 1 on dp for rank 1 on host a, which has exited",
    ),
}


@pytest.mark.torch
def test_a_deadlock_is_ended_with_no_flag(lab, launch):
    agents = {job: launch(job, body, ranks=ranks) for job, (ranks, body, _, _) in DEADLOCKS.items()}
    absent = launch("absent", "", init='RANK == 0 and dist.init_process_group("gloo")')
    for job, (_, _, cause, words) in DEADLOCKS.items():
        printed, verdict = agents[job].exits(1).err, why(lab, job)
        assert (verdict["cause"]["kind"], verdict["cause"]["rank"]) == cause
        assert re.search(words, verdict["cause"]["message"])
        folder = verdict["dumps"].removesuffix(" on host a")
        assert f"saved in       {folder}" in printed
        assert (Path(folder) / "gloo_trace_rank_0").exists() or job == "both-receive"
    assert "rank 0 waits in init_process_group for rank 1" in absent.exits(1).err


def test_the_hang_timeout_counts_only_waits_after_the_first_step(lab, launch):
    spared = {
        "start": f"RANK == 1 and load_batch(); dist.barrier(); {STEP}",
        "upload": f"{STEP}; dist.barrier(); cues.give(f'ready{{RANK}}'); load_batch()",
        "evaluation": f"""
            {STEP}
            while one:
                dist.broadcast(one.fill_(not os.path.exists("go")), 0), time.sleep(0.5)
        """,
    }
    agents = [launch(job, body, "--hang-timeout", 3) for job, body in spared.items()]
    for job in ("upload", "evaluation"):
        lab.status(job, until=lambda status: status["progress"])
    # A job that began later, with a longer timeout, shows that enough time has passed.
    body = f"{STEP}; RANK == 1 and load_batch(); dist.barrier()"
    hung = launch("hung", body, "--hang-timeout", 6, "--log-dir", "logs").exits(1)
    assert "rank 1 on host a hung: no progress for 6 s; rank 0 waits in barrier 1 on dp" in hung.err
    assert len(list(lab.folder.glob("logs/*/attempt_0/stall/gloo_trace_rank_?"))) == 2
    lab.cue("go")
    for agent in agents:
        agent.exits(0)


def test_the_first_step_timeout_bounds_the_start_and_nothing_else(lab, launch):
    flags = ("--first-step-timeout", 8)
    sound = launch("sound", f"{STEP}; RANK == 1 and load_batch(); dist.barrier()", *flags)
    lab.status("sound", until=lambda status: status["progress"])
    late = launch("late", f"RANK == 1 and load_batch(); dist.barrier(); {STEP}", *flags).exits(1)
    assert "rank 1 on host a hung: no first step within 8 s; rank 0 waits in barrier" in late.err
    lab.cue("go"), sound.exits(0)


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (2, "rank 2 on host a, at train.py:5 in load_batch, never came"),
        (9, "in all_reduce 1 on a new group"),
    ],
)
def test_after_a_scripts_own_timeout_the_verdict_leads_with_the_absent_rank(
    lab, launch, seconds, words
):
    body = f"""
        dist.barrier(), (group := dist.new_group(timeout=datetime.timedelta(seconds={seconds})))
        RANK == 2 and load_batch()
        dist.all_reduce(one, group=group)
    """
    printed = launch("job", body, ranks=3).exits(1).err
    assert re.search(f"failed: rank 2 on host a hung: rank [01] timed out; .*{words}", printed)
    verdict = why(lab, "job")
    assert (verdict["cause"]["rank"], verdict["victims"]) == (2, [0, 1])


def test_sizes_that_gloo_refuses_are_the_scripts_fault_and_no_loss_of_contact(lab, launch):
    launch("job", "dist.broadcast(torch.ones(1 if RANK else 9), 0); dist.barrier()").exits(134)
    verdict = why(lab, "job")
    assert (verdict["cause"]["rank"], verdict["suspects"]) == (None, [0, 1])
    assert "lost contact" not in verdict["cause"]["message"]
