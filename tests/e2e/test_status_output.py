"""What people see in a terminal, in a pipe and in a log."""

import contextlib
import fcntl
import json
import os
import re
import signal
import struct
import termios

import pytest

from tests.support.harness import BIN, wait_until

pytestmark = pytest.mark.frameworks(False)

STEPS = """
    import os, time, meshcoord
    with meshcoord.init(groups=False) as session:
        while not os.path.exists("finish"):
            session.step()
            time.sleep(0.01)
"""


def on_a_terminal(lab, *command, **settings):
    """Run it in the foreground of a terminal. It returns the process, and what reads the screen."""
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 50, 100, 0, 0))
    os.set_blocking(screen, False)

    def take_it():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # We may be a shell's background job.
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = lab.start(*command, preexec_fn=take_it, **streams, **settings)
    os.close(terminal)
    seen = bytearray()

    def read():
        with contextlib.suppress(OSError):
            while data := os.read(screen, 2**16):
                seen.extend(data)
        return seen.decode(errors="replace")

    return process, read


def test_watch_follows_a_job_from_waiting_to_its_end_in_plain_text(lab):
    script, coordinator = lab.script(STEPS), lab.serve()
    a = lab.agent("a", "--max-restarts", 1, script)
    a.wait_for("waiting for 1 more host")
    watching, as_json = (lab.ask("status", "job", "--watch", *more) for more in ((), ["--json"]))
    watching.wait_for(r"now +waiting for 1 more host.*\nto do +Start meshrun with --job job")
    lab.agent("b", "--max-restarts", 1, script)
    watching.wait_for(r"steps +step \d+")
    watching.wait_for("hosts +2 initialized: a, b")

    os.kill(lab.status()["ranks"][1]["pid"], signal.SIGKILL)
    watching.wait_for("last cause +generation 0: rank 1 on host b was killed by SIGKILL")
    watching.wait_for(r"lost +time \S+ s, .*\nhistory +1 new generation: signal at")
    before = lab.status(until=lambda status: status["generations"][-1]["initialized"])
    coordinator.signal(signal.SIGTERM), coordinator.exits(0)
    watching.wait_for("This is the last status that we got")
    lab.serve()
    assert lab.status()["generations"] == before["generations"]

    lab.cue("finish")
    assert "job job: succeeded at " in watching.exits(0).out.rpartition("\n\n")[2]
    assert not re.search(r"\x1b|\r| \n", watching.out)
    assert json.loads(as_json.exits(0).out.splitlines()[-1])["phase"] == "succeeded"


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_on_a_terminal_watch_draws_in_place_and_honours_no_color(lab, no_colour):
    lab.serve()
    lab.agent("a", lab.script(STEPS), nnodes=1).wait_for("generation 0")
    command = (BIN / "coordinator", "status", "job", "--watch", "--coordinator", lab.address)
    variables = {"TERM": "xterm", "NO_COLOR": no_colour}
    watching, screen = on_a_terminal(lab, *command, env=variables)
    wait_until(lambda: screen().count("running") >= 2, "two frames", screen)
    watching.signal(signal.SIGINT), watching.exits(130)
    assert "\x1b[1A" in screen()
    assert bool(re.search(r"\x1b\[3[0-7]m", screen())) == (not no_colour)


@pytest.mark.frameworks(True)
def test_on_a_terminal_meshrun_shows_its_progress_on_one_line(lab):
    lab.serve()
    script, flags = lab.script("print('hello')"), ("--job", "job", "--nnodes", 3, "--host-id", "a")
    command = (BIN / "meshrun", "--coordinator", lab.address, *flags, script)
    first, screen = on_a_terminal(lab, *command, env={"TERM": "xterm"})
    for joined, host in enumerate("bc", start=1):
        wait_until(lambda joined=joined: f"{joined} of 3 joined" in screen(), "progress", screen)
        piped = lab.agent(host, script, nnodes=3)
    first.exits(0)
    left = [line.rpartition("\r\x1b[K")[2] for line in screen().split("\r\n")]
    summary = "meshrun: job job, generation 0: mesh dp=3, per-device, rank {} on host {}, one of 3"
    opening, summary = "meshrun: job job, 3 hosts, runtime torch", f"{summary}, runtime torch"
    assert left == [opening, summary.format(0, "a"), "hello", ""]
    assert piped.exits(0).err.splitlines() == [opening, summary.format(2, "c")]


def test_both_daemons_can_log_json_and_nothing_else(lab):
    flag = ("--log-format", "json")
    coordinator = lab.serve(*flag)
    script = lab.script("print('mine'); raise SystemExit(7)")
    agent = lab.agent("a", *flag, "--max-restarts", 1, script, nnodes=1).exits(7)
    coordinator.wait_for('"event": "failed"')
    told, logged = ([json.loads(line) for line in p.err.splitlines()] for p in (agent, coordinator))
    assert agent.out == "mine\n" * 2
    assert {"level": "error", "job": "job", "host": "a", "generation": 1}.items() <= told[
        -1
    ].items()
    assert {"level": "warning", "job": "job", "event": "failed"}.items() <= logged[-1].items()
    assert all(line["time"].endswith("+00:00") and line["message"] for line in told + logged)
    for refused in (
        lab.meshrun("--nnodez", 2, *flag, script),
        lab.coordinator("serve", "--store=x", *flag),
    ):
        assert json.loads(refused.exits(2).err)["level"] == "error"


def test_what_a_worker_says_cannot_drive_the_operators_terminal(lab):
    coordinator = lab.serve()
    script = lab.script(r"raise ValueError('[red]\x1b]0;title\x07\x9b2J\u202e')")
    lab.agent("[bold]a", script, nnodes=1).exits(1)
    shown = [lab.ask(command, "job").exits(0).out for command in ("status", "why", "events")]
    for text in (*shown, coordinator.err):
        assert "host [bold]a raised ValueError: [red]" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.faults
@pytest.mark.frameworks(True)
def test_a_job_that_is_stuck_in_init_or_after_a_step_says_so_whichever_coordinator_is_asked(lab):
    script = lab.script("""
        import os, cues, meshcoord, torch
        if os.environ["RANK"] == "1":
            cues.wait("come")
        meshcoord.init().step()
        cues.wait("never")
    """)
    coordinator = lab.serve()
    lab.agents(script)
    lab.status(until=lambda s: s["reason"] == "waiting in init() for rank 1 on b to call it")
    lab.cue("come")
    lab.status(until=lambda status: status["looks_stuck"])
    coordinator.signal(signal.SIGKILL), coordinator.exits(-signal.SIGKILL)
    lab.serve()
    assert lab.status(until=lambda status: status["looks_stuck"])["progress"]["seconds_ago"] > 20
    assert "running, but stuck" in lab.ask("status").exits(0).out

    lab.ask("restart", "job").exits(0)
    after = lab.status(until=lambda status: status["generations"][0]["seconds_lost"])
    assert after["generations"][0]["seconds_lost"] > 20


def test_watch_does_not_mistake_a_new_run_for_the_one_that_it_was_watching(lab):
    lab.serve()
    first = lab.agent("a", lab.script(STEPS), nnodes=1)
    first.wait_for("generation 0")
    watching = lab.ask("status", "job", "--watch")
    watching.wait_for("job job: ")
    watching.signal(signal.SIGSTOP)
    lab.cue("finish"), first.exits(0)
    lab.agent("a", lab.script("")).wait_for("waiting for 1 more host")
    watching.signal(signal.SIGCONT)
    assert "a new one has taken its name" in watching.exits(0).err
