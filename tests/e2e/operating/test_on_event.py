"""--on-event runs once for each piece of news, whoever is left to run it."""

import json
import signal

import pytest

from tests.support.harness import wait_until

pytestmark = pytest.mark.frameworks(False)

RECORDS = ("--on-event", "cat >> told")
WAITS = "import cues; cues.tell(); cues.wait('never')"


def told(lab, file="told"):
    path = lab.folder / file
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def test_each_failure_and_the_end_are_told_once_by_the_agents_and_once_by_the_coordinator(lab):
    lab.serve("--on-event", "cat >> served")
    script = lab.script("import os; assert os.environ['RANK'] == '0', '$(touch ran)'")
    for agent in lab.agents(*RECORDS, "--max-restarts", 1, script):
        agent.exits(1)
    wait_until(lambda: len(told(lab, "served")) == 3)
    events = [
        json.loads(line) for line in lab.ask("events", "job", "--json").exits(0).out.splitlines()
    ]
    for file in ("told", "served"):
        news = sorted(told(lab, file), key=lambda event: event["sequence"])
        assert [event["kind"] for event in news] == ["failure", "failure", "failed"]
        assert {(event.pop("job"), event.pop("cause")["rank"]) for event in news} == {("job", 1)}
        assert news == [event for event in events if event["kind"].startswith("fail")]
    assert not (lab.folder / "ran").exists()


@pytest.mark.parametrize("has_serve", [True, False])
def test_the_end_is_told_when_every_agent_is_signalled(lab, has_serve):
    script = lab.script(WAITS)
    agents = (
        lab.serve() and lab.agents(*RECORDS, script)
        if has_serve
        else [lab.meshrun(*RECORDS, script)]
    )
    for agent in agents:
        agent.wait_for_facts(1)
    for agent in agents:
        agent.signal(signal.SIGTERM)
    for agent in agents:
        agent.exits(143)
    assert [event["kind"] for event in told(lab) if event["kind"] != "failure"] in (
        ["stopped"],
        ["failed"],
    )


def test_the_loss_of_the_host_that_has_the_coordinator_is_told_once(lab):
    flags = ("--nnodes", 3, "--rdzv-endpoint", lab.address, *RECORDS, "--node-rank")
    script = lab.script(WAITS)
    head, *others = (lab.meshrun(*flags, n, "--host-id", f"h{n}", script) for n in range(3))
    for agent in others:
        agent.wait_for_facts(1)
    head.signal(signal.SIGKILL)
    for agent in others:
        agent.exits(1)
    assert [(event["kind"], event["cause"]["host"]) for event in told(lab)] == [
        ("failure", "h0"),
        ("failed", "h0"),
    ]


@pytest.mark.faults
def test_a_command_that_hangs_or_fails_holds_up_no_restart_and_is_reported(lab):
    script = lab.script("import os; assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'")
    command = "if grep -q failure; then sleep 600; else echo no route >&2; exit 6; fi"
    printed = lab.meshrun("--max-restarts", 1, "--on-event", command, script).exits(0).err
    assert "--on-event failed with code 6: no route" in printed
    assert printed.index("generation 1:") < printed.index("--on-event was killed after")


@pytest.mark.faults
@pytest.mark.frameworks(True)
def test_a_stall_is_told(lab):
    script = lab.script("""
        import cues, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.get_rank() and cues.wait("go"), dist.barrier()
    """)
    lab.serve()
    agents = lab.agents(*RECORDS, script)
    assert "for rank 1 on host b" in wait_until(lambda: told(lab))[0]["message"]
    lab.cue("go")
    for agent in agents:
        agent.exits(0)
    assert [event["kind"] for event in told(lab)] == ["stuck", "succeeded"]
