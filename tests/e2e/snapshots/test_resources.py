"""What snapshots take of memory and ports, and that the lack of either never stops training."""

import os
import resource
import signal

import psutil
import pytest

from tests.support.harness import wait_until

pytestmark = pytest.mark.frameworks(False)

MIB = 2**20


def megabytes(counting, host):
    return sum(path.stat().st_blocks * 512 for path in counting.buffers(host)) / MIB


def test_replicas_are_kept_once_a_host_and_three_times_over(lab, counting):
    lab.serve()
    counting.start("a", "--nproc-per-node", 3, nnodes=1, env={"SIZE": str(MIB)})
    state = counting.run_until(8, copies=0)["snapshot"]["bytes"] / MIB
    assert state == pytest.approx(3 * 8 + 8, abs=0.1)
    assert 3 * state < megabytes(counting, "a") < 3.05 * state

    os.kill(counting.restored(0, 3)[0]["pid"], signal.SIGKILL)
    got = counting.restored(1, 3)
    assert [(each["own"], each["same"]) for each in got] == [
        ([n + 8], [8]) for n in (0, 1000, 2000)
    ]


def test_no_port_opens_until_the_job_takes_a_snapshot(lab, counting):
    def ports():
        agents = (psutil.Process(agent.pid) for agent in counting.agents.values())
        return [c.laddr.ip for agent in agents for c in agent.net_connections() if not c.raddr]

    lab.serve()
    counting.start("ab")
    counting.restored(0)
    assert (ports(), lab.status()["snapshot"]) == ([], None)
    counting.run_until(1)
    assert ports() == ["127.0.0.1"] * 2


@pytest.mark.faults
def test_a_frozen_peer_stalls_nothing_and_status_shows_copies_behind(lab, counting):
    lab.serve("--host-timeout", 600)
    counting.start("ab", nnodes=1, env={"SIZE": str(MIB)})
    active = counting.run_until(2)["ranks"][0]["host"]
    [spare] = set("ab") - {active}
    counting.agents[spare].signal(signal.SIGSTOP)
    snapshot = counting.run_until(12, copies=0)["snapshot"]
    assert snapshot["message"].endswith("a lost host would send the job back to step 2")
    counting.agents[spare].signal(signal.SIGCONT)
    counting.run_until(12, copies=1)


@pytest.mark.faults
def test_copies_that_are_slower_than_steps_still_add_up_to_a_step(lab, counting):
    lab.serve("--host-timeout", 2)
    counting.start("abc", "--spares", 1, env={"SIZE": str(MIB), "PAUSE": "0"})
    counting.put("until", "100000")
    status = lab.status(until=lambda s: ((s["snapshot"] or {}).get("copied_step") or 0) > 60)
    counting.agents[status["ranks"][1]["host"]].signal_all(signal.SIGKILL)
    first, second = counting.restored(1)
    assert first["step"] == second["step"] > 50
    assert second["own"] == [1000 + first["step"]]


@pytest.mark.faults
@pytest.mark.parametrize(("megabytes_of_state", "kept"), [(520, "fewer"), (1000, "no")])
def test_in_a_tight_cgroup_fewer_are_kept_or_none(lab, cgroup, megabytes_of_state, kept):
    script = lab.script(f"""
        import meshcoord
        session, state = meshcoord.init(groups=False), b"x" * {megabytes_of_state} * 2**20
        for step in range(5):
            session.snapshot(step, state)
    """)
    agent = lab.meshrun(script, preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"))
    assert agent.exits(0).err.count("for lack of memory") == 1
    assert f"this host is keeping {kept} snapshots" in agent.err


@pytest.mark.faults
def test_a_job_that_comes_to_need_the_memory_gets_it(lab, cgroup):
    script = lab.script("""
        import time, meshcoord
        session, state = meshcoord.init(groups=False), {"bytes": b"x" * 400 * 2**20}
        for step in range(4):
            session.snapshot(step, state)
        more = [time.sleep(0.02) or b"x" * 2**23 for _ in range(128)]
    """)
    agent = lab.meshrun(script, preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"))
    assert "keeping fewer snapshots: the cgroup has" in agent.exits(0).err


# io_uring pins the buffers that it is given, just as CUDA's driver does.
PINNING = """
    import ctypes, os, time, meshcoord
    from meshcoord._snapshots.values import byte_strings, memory_copies

    call, write = ctypes.CDLL(None).syscall, byte_strings.write

    def pin_and_write(copies, buffer):
        if not buffer.unpin:
            span = (ctypes.c_size_t * 2)(memory_copies.address_of(buffer.view), len(buffer.view))
            ring = call(425, 1, ctypes.create_string_buffer(120))
            if ring < 0 or call(427, ring, 0, span, 1):
                raise SystemExit(print("no io_uring"))
            buffer.unpin = lambda: (call(427, ring, 1, None, 0), os.close(ring))
        write(copies, buffer)

    byte_strings.write = pin_and_write
"""


@pytest.mark.faults
def test_pinned_memory_is_given_back_too_and_the_newest_snapshot_stays(lab, cgroup):
    script = f"""{PINNING}
    session, state = meshcoord.init(groups=False), {{"bytes": b"x" * 300 * 2**20}}
    for step in range(4):
        session.snapshot(step, state)
    more = [time.sleep(0.02) or b"x" * 2**23 for _ in range(128)]
    del more
    print(session.restore(state).step)
    """
    enter = (cgroup / "cgroup.procs").write_text
    agent = lab.meshrun(lab.script(script), preexec_fn=lambda: enter("0")).exits(0)
    if "no io_uring" in agent.out:
        pytest.skip("this kernel lets us pin nothing")
    assert "keeping fewer snapshots: the cgroup has" in agent.err
    assert agent.out == "3\n"


@pytest.mark.faults
def test_a_large_state_takes_four_times_its_memory_and_outlives_a_host(lab, counting):
    lab.serve("--host-timeout", 2)
    counting.start("abc", "--spares", 1, env={"SIZE": str(5 * MIB // 2)})
    for step in range(1, 6):
        counting.put("until", str(step))
        status = lab.status(until=lambda s, n=step: (s["snapshot"] or {}).get("copied_step") == n)
    first, second = (rank["host"] for rank in status["ranks"])
    assert megabytes(counting, first) == pytest.approx(4 * 40, rel=0.02)
    counting.agents[second].signal_all(signal.SIGKILL)
    assert [each["step"] for each in counting.restored(1)] == [5, 5]

    # With no new snapshot, the restored one is copied again.
    lab.status(until=lambda s: (s["snapshot"] or {}).get("copied_step") == 5)
    counting.start("d", "--spares", 1, env={"SIZE": str(5 * MIB // 2)})
    counting.agents[first].signal_all(signal.SIGKILL)
    assert [each["step"] for each in counting.restored(2)] == [5, 5]


def test_the_memory_is_freed_even_if_a_child_outlives_the_job(lab, counting):
    script = lab.script("""
        import os, cues, meshcoord
        meshcoord.init(groups=False).snapshot(1, {"bytes": b"x" * 2**24})
        print("taken")
        cues.wait("opened" if os.fork() else "seen")
    """)
    agent = counting.agents["a"] = lab.meshrun(script)
    agent.wait_for("taken")
    [path] = counting.buffers("a")
    with path.open("rb") as buffer:
        lab.cue("opened")
        agent.exits(0)
        wait_until(lambda: os.fstat(buffer.fileno()).st_blocks == 0)
    lab.cue("seen")


@pytest.mark.faults
def test_hosts_that_drift_apart_between_collectives_still_keep_a_step_in_common(lab):
    script = lab.script("""
        import os, time, cues, meshcoord
        session = meshcoord.init(groups=False)
        kept = session.restore({})
        if session.generation:
            raise SystemExit(cues.tell(step=kept and kept.step))
        for step in range(1, 61):
            time.sleep(0.03 * (1 + session.rank))
            session.snapshot(step, {})
            if (step, session.rank) == (60, 0):
                os._exit(1)
            if step % 10 == 0:
                session.barrier()
    """)
    lab.serve()
    a, b = (agent.exits(0).facts for agent in lab.agents("--max-restarts", 1, script))
    assert a[0]["step"] == b[0]["step"] >= 32


@pytest.mark.parametrize(
    ("limit", "used", "steps", "warnings"),
    [("AS", "vms", [None, 1], 1), ("DATA", "data", [3, 3], 0)],
)
def test_a_limit_on_a_workers_mappings_never_ends_its_training(lab, limit, used, steps, warnings):
    script = lab.script(f"""
        import resource, cues, meshcoord, numpy, psutil

        session, state = meshcoord.init(groups=False), {{"x": numpy.ones(2**24)}}
        session.snapshot(1, state)
        limit, now = resource.RLIMIT_{limit}, psutil.Process().memory_info().{used}
        resource.setrlimit(limit, (now + 2**26, resource.RLIM_INFINITY))
        for step in (2, 3):
            session.snapshot(step, state)
        within_limit = session.restore(state)
        resource.setrlimit(limit, (resource.RLIM_INFINITY,) * 2)
        cues.tell(steps=[kept and kept.step for kept in (within_limit, session.restore(state))])
    """)
    agent = lab.meshrun(script).exits(0)
    assert [each["steps"] for each in agent.facts] == [steps]
    assert agent.err.count("skipping snapshots") == warnings


def test_an_error_in_the_agent_never_ends_training(lab):
    script = lab.script("""
        import meshcoord
        session = meshcoord.init(groups=False)
        session.snapshot(1, {"bytes": b"small"})
        for step in range(2, 4):
            session.snapshot(step, {"bytes": b"x" * 2**24})
        print(session.restore({}).step)
    """)
    limit = resource.RLIMIT_FSIZE, (2**22, 2**22)
    agent = lab.meshrun(script, preexec_fn=lambda: resource.setrlimit(*limit)).exits(0)
    assert agent.out == "1\n"
    assert agent.err.count("skipping snapshots, since this host's agent got an error") == 1


@pytest.mark.faults
def test_a_stopped_agent_holds_training_up_once_and_costs_no_earlier_snapshot(lab):
    script = lab.script("""
        import os, cues, meshcoord
        from meshcoord import _agent_requests as requests

        requests._SILENCE_SECONDS = 4
        session = meshcoord.init(groups=False)
        session.snapshot(1, {}), session.barrier()
        print("taken", flush=True), cues.wait("stopped")
        for step in range(2, 30):
            session.snapshot(step, {})
            cues.give(f"{step}-{session.rank}"), cues.wait(f"{step}-{1 - session.rank}")
        cues.wait("continued")
        steps = [session.restore({}).step]
        session.snapshot(30, {})
        cues.tell(steps=[*steps, session.restore({}).step])
    """)
    lab.serve("--host-timeout", 3)
    agents = lab.agents(script)
    lab.status(until=lambda status: (status["snapshot"] or {}).get("copies"))
    agents[1].signal(signal.SIGSTOP)
    lab.cue("stopped")
    wait_until(lambda: all(list(lab.folder.glob(f"*29-{rank}")) for rank in (0, 1)))
    agents[1].signal(signal.SIGCONT)
    lab.cue("continued")
    assert [agent.exits(0).facts[0]["steps"] for agent in agents] == [[1, 30]] * 2
    assert agents[1].err.count("skipping snapshots, since this host's agent doesn't answer") == 1
