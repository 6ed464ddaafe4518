"""A script's last save is given its time, and a save that fails is told."""

import signal

import pytest

pytestmark = pytest.mark.faults

STARTS = {
    "warm": ["train.py"],
    "cold": ["--no-warm", "train.py"],
    "wrapped": ["--no-python", "sh", "-c", "python -u train.py; exit $?"],
}
LOADER = """
    import os, signal, subprocess, sys, time, cues, torch

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            if index == 0:
                (decoder := subprocess.Popen(["sleep", "600"])).terminate()
                decoder.wait()
            return index

    batches = iter(torch.utils.data.DataLoader(Numbers(), num_workers=1, persistent_workers=True))

    def save():
        for _ in range(20):
            next(batches), time.sleep(0.02)
        print("saved")
"""


@pytest.mark.parametrize("start", STARTS)
def test_a_handler_finishes_its_save_when_a_peer_fails(lab, start):
    lab.script("""
        import os, signal, sys, time, cues, torch

        def save(*_):
            time.sleep(2.2)
            print("saved")
            sys.exit(0)

        if os.environ["RANK"] == "1":
            cues.wait("ready")
            sys.exit(7)
        assert signal.signal(signal.SIGTERM, save) is signal.SIG_DFL
        assert signal.getsignal(signal.SIGTERM) is save
        cues.give("ready")
        cues.wait("never")
    """)
    agent = lab.meshrun("--nproc-per-node", 2, *STARTS[start]).exits(7)
    assert "saved" in agent.out
    assert "waiting up to 30 s for the SIGTERM handler of rank 0" in agent.err


@pytest.mark.parametrize(
    "then", ["cues.wait('never')", "dist.barrier()"], ids=["has returned", "can't start"]
)
def test_a_handler_that_is_not_running_is_not_waited_for(lab, then):
    script = lab.script(f"""
        import os, signal, sys, time, cues, torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group([0, 1])
        rank = dist.get_rank()
        signal.signal(signal.SIGTERM, lambda *_: None)
        dist.barrier()
        if rank == 2:
            time.sleep(0.3)
            sys.exit(7)
        cues.wait("never") if rank else {then.replace("()", "(group)")}
    """)
    agent = lab.meshrun("--nproc-per-node", 3, "--shutdown-timeout", 600, script).exits(7)
    assert "waiting up to" not in agent.err


@pytest.mark.parametrize(
    ("start", "whom"), [("warm", "agent"), ("wrapped", "agent"), ("wrapped", "everyone")]
)
def test_a_stop_leaves_the_loader_to_a_script_that_handles_sigterm(lab, start, whom):
    lab.script(f"""{LOADER}
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    helper = subprocess.Popen(["sleep", "600"])
    next(batches), cues.tell()
    while not stop:
        next(batches), time.sleep(0.01)
    save()
    print("the helper's exit code is", helper.poll())
    """)
    agent = lab.meshrun("--shutdown-timeout", 600, *STARTS[start])
    agent.wait_for_facts(1)
    (agent.signal if whom == "agent" else agent.signal_all)(signal.SIGTERM)
    assert "saved" in agent.exits(143).out
    assert f"exit code is {None if whom == 'agent' else -15}" in agent.out
    assert "Traceback" not in agent.err


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_a_schedulers_sigterm_to_every_process_keeps_the_should_stop_save(lab, start):
    lab.script(f"""{LOADER}
    import meshcoord
    with meshcoord.init() as s:
        next(batches), s.step(), cues.tell()
        while not s.should_stop:
            next(batches), time.sleep(0.01), s.step()
        save()
    """)
    agent = lab.meshrun(*STARTS[start])
    agent.wait_for_facts(1)
    agent.signal_all(signal.SIGTERM)
    assert "saved" in agent.exits(143).out
    assert "Traceback" not in agent.err


@pytest.mark.parametrize("start", ["cold", "wrapped"])
@pytest.mark.parametrize(
    ("command", "save", "cause"),
    [
        (["stop", "job"], "time.sleep(600)", "killed by SIGKILL when its 2 s to stop were up"),
        (["drain", "job", "a"], "open('/dev/full', 'wb', 0).write(b'1')", "No space left"),
        (["stop", "job"], "exec('raise OSError(\"/gloo/transport/tcp\")')", "/gloo/transport/tcp"),
    ],
    ids=["cut short", "disk full", "lost peer"],
)
def test_a_save_that_fails_is_no_clean_stop(lab, command, save, cause, start):
    lab.script(f"""
        import signal, time, cues
        signal.signal(signal.SIGTERM, lambda *_: {save})
        cues.tell()
        cues.wait("never")
    """)
    lab.serve()
    agent = lab.agent("a", "--shutdown-timeout", 2, *STARTS[start], nnodes=1)
    agent.wait_for_facts(1)
    warning = lab.ask(*command).exits(0).err
    assert "it did not stop cleanly" in warning
    assert cause in warning
    assert cause in lab.why()["message"]


def test_a_preemption_that_loses_no_step_is_no_failure(lab):
    script = lab.script("""
        import time, cues, meshcoord
        with meshcoord.init(groups=False) as s:
            s.step(), cues.tell()
            while not (s.should_stop or s.generation):
                time.sleep(0.01), s.step()
    """)
    lab.serve()
    a, b = lab.agents("--no-warm", script)
    a.wait_for_facts(1), b.wait_for_facts(1)
    b.signal(signal.SIGTERM)
    lab.agent("c", "--no-warm", script).exits(0)
    assert "generation 0 ended: host b left: its agent was signalled" in a.exits(0).err
    assert lab.why()["cause"]["preempted"]
    assert "fail" not in a.err + lab.ask("events", "job").exits(0).out
