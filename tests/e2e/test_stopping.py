"""Stopping at one step: drain, stop, restart, growth and SIGTERM."""

import signal

import psutil
import pytest

from tests.support.harness import wait_until

pytestmark = pytest.mark.faults

# No collective keeps the ranks in step, so only our agreement can. Rank 0 is far ahead at first.
STEPS = """
    import os, time, cues, meshcoord
    with meshcoord.init(groups=False) as s:
        for step in range(10**6):
            s.step(step)
            if s.should_stop:
                s.barrier("saved")
                cues.tell(stopped=[s.generation, step])
                break
            if step == 1:
                print("stepping", s.generation, "of", s.world_size)
            if os.path.exists("finish"):
                break
            time.sleep(0.02 if step > 20 else 0.002 * s.rank)
"""
FLAGS = ("--no-warm", "--nproc-per-node", 2)


def started(lab, *flags, script=STEPS, hosts="abc", **settings):
    script = lab.script(script)
    lab.serve()
    agents = [lab.agent(host, *FLAGS, *flags, script, **settings) for host in hosts[:2]]
    for agent in agents:
        agent.wait_for("stepping 0", times=2)
    for host in hosts[2:]:
        agents.append(lab.agent(host, *FLAGS, *flags, script, **settings))
        agents[-1].wait_for("as a spare")
    return agents


def stopped_together(*agents):
    stops = [tuple(facts["stopped"]) for agent in agents for facts in agent.wait_for_facts(2)]
    assert len(set(stops)) == 1, stops


@pytest.mark.parametrize("how", ["drain", "agent", "everyone twice"])
def test_a_host_is_given_up_at_one_step_and_a_spare_carries_on(lab, how):
    a, b, c = started(lab)
    if how == "drain":
        assert lab.ask("drain", "job", "a").exits(0).out.startswith("a has left job job")
    elif how == "agent":
        a.signal(signal.SIGTERM)
    else:
        a.signal_all(signal.SIGTERM), a.signal_all(signal.SIGTERM)
    stopped_together(a, b)
    a.exits(3 if how == "drain" else 128 + signal.SIGTERM)
    c.wait_for("ranks 0-1 on host c")
    lab.cue("finish")
    b.exits(0), c.exits(0)
    assert lab.status()["restarts"] == 0


def test_restart_a_workers_sigterm_and_stop_each_end_a_generation_at_one_step(lab):
    a, b, c = started(lab)
    assert lab.status(until=lambda status: status["progress"])["progress"]["step"] > 0
    lab.ask("restart", "job").exits(0)
    stopped_together(a, b)
    a.wait_for("stepping 1", times=2), b.wait_for("stepping 1", times=2)
    status = lab.status(until=lambda status: status["phase"] == "running")
    lab.start("kill", status["ranks"][3]["pid"]).exits(0)
    a.wait_for("stepping 2", times=2), b.wait_for("stepping 2", times=2)
    lab.ask("stop", "job").exits(0)
    stops = {tuple(facts["stopped"]) for agent in (a, b) for facts in agent.exits(3).facts}
    assert (sorted(generation for generation, _ in stops), len(a.facts)) == ([0, 1, 2], 6)
    c.exits(3)
    assert "rank 3 on b got SIGTERM" in lab.ask("events", "job").exits(0).out


def test_a_job_grows_at_one_step_and_shrinks_again(lab):
    a, b, c = started(lab, nnodes="2:3")
    stopped_together(a, b)
    for agent in (a, b, c):
        agent.wait_for("stepping 1 of 6", times=2)
    a.signal(signal.SIGTERM)
    c.wait_for("generation 2: mesh dp=4, per-device, ranks 0-1 on host c")
    lab.cue("finish")
    assert "generation 2: mesh dp=4, per-device, ranks 2-3" in b.exits(0).err


def test_a_script_that_never_reads_should_stop_has_its_own_handler_called(lab):
    script = """
        import signal, sys, time, cues, meshcoord
        s = meshcoord.init(groups=False)
        s.rank % 2 and s.step()  # Half install their handler after their first step, half before.
        signal.signal(signal.SIGTERM, lambda *_: (cues.tell(stopped=[step]), sys.exit(0)))
        s.rank % 2 or s.step()
        for step in range(10**6):
            s.step()
            step or print("stepping", s.generation)
            time.sleep(0.02)
    """
    a, b = started(lab, script=script, hosts="ab")
    lab.ask("restart", "job").exits(0)
    stopped_together(a, b)
    a.wait_for("stepping 1")


def test_a_script_that_heeds_nothing_is_not_waited_for(lab):
    script = STEPS.replace("s.should_stop", "False")
    agents = started(lab, "--shutdown-timeout", 10**6, script=script, hosts="ab")
    lab.ask("stop", "job").exits(0)
    assert "cleanly" not in agents[0].exits(3).err


def test_a_second_sigterm_spares_a_save_that_is_made_after_the_session(lab):
    script = STEPS + "    print('saving'); cues.wait('go'); print('saved')"
    agent = lab.meshrun("--no-warm", lab.script(script))
    agent.wait_for("stepping")
    agent.signal_all(signal.SIGTERM)
    agent.wait_for("saving")
    agent.signal_all(signal.SIGTERM)
    lab.cue("go")
    assert "saved" in agent.exits(143).out


def test_a_worker_that_exits_0_just_before_its_agent_is_signalled_has_not_finished(lab):
    script = lab.script("""
        import os, cues
        if not os.path.exists("go"):
            cues.tell(pid=os.getpid()), cues.wait("go")
        else:
            print("carried on")
    """)
    lab.serve()
    a = lab.agent("a", script, nnodes=1)
    [worker] = a.wait_for_facts(1)
    b = lab.agent("b", script, nnodes=1)
    b.wait_for("as a spare")
    a.signal(signal.SIGSTOP), lab.cue("go")
    wait_until(lambda: not psutil.pid_exists(worker["pid"]))
    a.signal(signal.SIGTERM), a.signal(signal.SIGCONT)
    assert "carried on" in b.exits(0).out


def test_the_shutdown_timeout_bounds_a_save(lab):
    script = STEPS.replace('s.barrier("saved")', 'print("saving"); cues.wait("never")')
    agents = started(lab, "--shutdown-timeout", 3, script=script, hosts="ab")
    lab.ask("stop", "job").exits(0)
    for agent in agents:
        assert "killing the workers; --shutdown-timeout" in agent.exits(3).err


def test_by_default_a_save_gets_long_and_keeps_it_when_a_peer_dies(lab):
    saving = 'print("saving"); s.rank == 3 and 1 / 0; cues.wait("saved")'
    a, b = started(lab, script=STEPS.replace('s.barrier("saved")', saving), hosts="ab")
    stop = lab.ask("stop", "job")
    lab.status(until=lambda status: status["cause"])
    a.wait_for("waiting up to 900 s")
    lab.cue("saved")
    assert (len(a.exits(3).facts), len(b.exits(3).facts)) == (2, 1)
    for process in (a, stop.exits(0)):
        assert "rank 3 on host b raised ZeroDivisionError" in process.err


def test_held_workers_go_on_and_stop_when_the_coordinator_comes_back(lab):
    script = lab.script(STEPS)
    coordinator = lab.serve()
    a, b = lab.agents(*FLAGS, script)
    a.wait_for("stepping", times=2), b.wait_for("stepping", times=2)
    coordinator.signal(signal.SIGKILL)
    a.wait_for("The workers go on")
    a.signal(signal.SIGTERM)
    lab.serve()
    stopped_together(a, b)


def test_sigterm_to_a_whole_host_is_no_failure_for_a_script_without_steps(lab):
    script = "import os, cues; print('stepping', 0); cues.wait('finish')"
    a, b, c = started(lab, script=script)
    b.signal_all(signal.SIGTERM)
    c.wait_for("stepping", times=2)
    lab.cue("finish")
    assert "host b left: its agent was signalled" in a.exits(0).err


def test_a_signal_that_no_worker_handles_ends_nothing_and_one_gets_past_a_wrapper(lab):
    lab.script("""
        import signal, cues
        signal.signal(signal.SIGUSR2, lambda *_: print("got USR2"))
        print("ready")
        cues.wait("finish")
    """)
    agent = lab.meshrun("--no-python", "sh", "-c", "python -u train.py; exit $?")
    agent.wait_for("ready")
    agent.signal(signal.SIGUSR1), agent.signal(signal.SIGUSR2)
    agent.wait_for("got SIGUSR1, and no worker has a handler"), agent.wait_for("got USR2")
    lab.cue("finish")
    agent.exits(0)


def test_without_an_agent_sigterm_stops_a_script_at_a_step_but_still_ends_its_children(lab):
    script = lab.script("""
        import multiprocessing, os, signal, time, meshcoord
        s = meshcoord.init(groups=False)
        s.step(0)
        reading, writing = os.pipe()
        child = multiprocessing.Process(target=lambda: (os.write(writing, b"."), time.sleep(600)))
        child.start(), os.read(reading, 1), child.terminate(), child.join()
        before = s.should_stop
        os.kill(os.getpid(), signal.SIGTERM)
        between = s.should_stop
        s.step(1)
        print(child.exitcode, before, between, s.should_stop)
        try:
            s.step(1.5)
        except meshcoord.UsageError as error:
            print(error)
    """)
    expected = "-15 False False True\nstep() takes a whole number, not 1.5.\n"
    assert lab.python(script).exits(0).out == expected


def embedded(lab, *hosts):
    script, (_, _, port) = lab.script(STEPS), lab.address.partition(":")
    flags = ("--job", "job", "--nnodes", 2, "--host-id", "a", "--node-rank", 0, *FLAGS)
    a = lab.meshrun(*flags, script, env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port})
    others = []
    for host in hosts:
        others.append(lab.agent(host, *FLAGS, script))
        others[-1].wait_for("stepping|as a spare")
    return a, *others


def test_an_embedded_coordinator_outlasts_the_draining_of_its_host(lab):
    a, b, c, d = embedded(lab, *"bcd")
    lab.ask("drain", "job", "a").exits(0)
    a.wait_for("staying until job job ends"), c.wait_for("stepping 1")
    lab.cue("finish")
    b.exits(0), c.exits(0), d.exits(0)
    assert a.exits(3).err.count("but not of this one") == 1


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_the_job_ends_with_the_agent_that_embeds_its_coordinator(lab, signum):
    a, b, c = embedded(lab, *"bc")
    a.wait_for("stepping", times=2), b.wait_for("stepping", times=2)
    a.signal(signum)
    if signum == signal.SIGTERM:
        stopped_together(a, b)
    for agent in (b, c):
        assert "the agent that r" in agent.exits(3 if signum == signal.SIGTERM else 1).err
    wait_until(lambda: not lab.living())


def test_a_sigterm_handler_that_is_installed_after_the_last_step_so_far_is_run(lab):
    script = lab.script("""
        import os, time, cues, meshcoord
        from signal import SIGTERM, signal
        s = meshcoord.init(groups=False)
        s.step()
        if s.rank == 0:
            signal(SIGTERM, lambda *_: (cues.give("saved"), os._exit(0)))
            cues.give("installed")
            time.sleep(100)
        cues.wait("installed")
        raise SystemExit(9)
    """)
    lab.meshrun(*FLAGS, script).exits(9)
    assert (lab.folder / "saved").exists()
