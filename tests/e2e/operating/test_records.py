"""What a run with no `coordinator serve` leaves, and the commands that read it."""

import json
import re
import signal
from dataclasses import replace

import pytest

from meshcoord_common import run_records
from tests.support.harness import ROOT, STAMP, wait_until

pytestmark = pytest.mark.frameworks(False)

FAILS = """
    import os, sys, cues
    generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print("in generation", generation, flush=True)
    if generation == 1 and "waits" in sys.argv:
        cues.wait("never")
    raise ValueError(f"bug {generation}")
"""


def ask(lab, *arguments):
    """With a port of the lab's own in place of the default, which may be anybody's."""
    command = (
        "from meshcoord_protocol import address; "
        f"address.DEFAULT_ADDRESS = address.Address.parse({lab.address!r}); "
        "from meshcoord_coordinator.cli.main import main; main()"
    )
    return lab.python("-c", command, *arguments)


def records(lab):
    return sorted((lab.home / ".local/state/meshcoord/runs").glob("*.json"))


@pytest.mark.faults
def test_a_run_that_has_ended_is_explained_from_its_record(lab):
    lab.meshrun("--job", "gpt", lab.write("fine.py", "")).exits(0)
    flags = ("--job", "gpt", "--max-restarts", 1, "--log-dir", "logs")
    agent = lab.meshrun(*flags, lab.script(FAILS)).exits(1)
    ours = re.findall(r"(?m)^.*(?:meshrun: |error: job).*", agent.stamped_err)
    assert len(ours) > 3
    assert all(STAMP.match(line) for line in ours)

    first, second = records(lab)
    [copy] = lab.folder.glob("logs/run-*.json")
    assert {file.stat().st_mode & 0o777 for file in (second, copy)} == {0o600}
    commands = [
        ("why", "gpt"),
        ("why", "gpt", "--generation", 0, "--json"),
        ("events", "gpt"),
        ("status", "gpt", "--json"),
        ("status",),
        ("status", copy),
        ("status", run_records.read(first).status.run_id),
    ]
    why, earlier, events, status, listing, from_copy, by_id = [
        each.exits(0) for each in [ask(lab, *command) for command in commands]
    ]
    assert "ValueError: bug 1" in why.out
    assert "from its record of" in why.err
    assert str(second) in why.err
    assert json.loads(earlier.out)["cause"]["detail"] == "ValueError: bug 0"
    assert re.findall(r"gen \d  (fail\w+)", events.out) == ["failure", "failure", "failed"]
    status = json.loads(status.out)
    assert (status["phase"], status["record"]) == ("failed", str(second))
    assert len(status["earlier_runs"]) == 1
    assert re.findall(r"(?m)^gpt +(\w+)", listing.out) == ["succeeded", "failed"]
    assert from_copy.out.startswith("job gpt: failed at ")
    assert by_id.out.startswith("job gpt: succeeded at ")

    assert "reach" in lab.ask("status", "gpt").exits(1).err

    second.write_text(second.read_text()[:100])
    ask(lab, "why", "gpt").is_refused("is damaged")
    ask(lab, "why", "other").exits(1)


@pytest.mark.faults
def test_a_living_coordinator_comes_first_and_a_killed_ones_record_doesnt_say_running(lab):
    command = ("--job", "gpt", "--max-restarts", 1, lab.script(FAILS))
    lab.meshrun(*command).exits(1)
    agent = lab.meshrun(*command, "waits")
    agent.wait_for("in generation 1")
    assert "record" not in json.loads(ask(lab, "status", "gpt", "--json").exits(0).out)
    wait_until(lambda: run_records.read(records(lab)[-1]).events[-1].kind == "running")
    agent.signal(signal.SIGKILL)
    agent.exits(-signal.SIGKILL)

    assert ask(lab, "status", "gpt").exits(0).out.startswith("job gpt: unknown")
    why = ask(lab, "why", "gpt").exits(0).out
    assert "ValueError: bug 0" in why
    assert "while it was running. Its coordinator on" in why


def test_a_home_that_cant_be_written_costs_one_warning(lab):
    (lab.home / ".local").touch()
    assert lab.meshrun(lab.script("")).exits(0).err.count("can't keep this run's record") == 1


def test_records_are_bounded_in_number_and_size(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    record = run_records.read(ROOT / "tests/released/record-1.json")
    events = [replace(record.events[0], sequence=n, message="x" * 2000) for n in range(1000)]
    text = run_records.as_text(replace(record, events=tuple(events)))
    assert len(text) <= run_records.MOST_BYTES
    assert json.loads(text)["events"][-1]["sequence"] in (999, "999")

    for number in range(run_records.MOST_RECORDS + 5):
        run_records.save(f"{number}-0-0.json", "")
    assert len(list(tmp_path.glob("meshcoord/runs/*"))) == run_records.MOST_RECORDS
