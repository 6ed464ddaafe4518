"""--snapshot-dir: the work outlives the job, whichever way that ends."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

import meshcoord
from tests.e2e.snapshots.disk_jobs import Jobs
from tests.support.harness import kill_all, wait_until

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]


@pytest.fixture
def jobs(lab):
    return Jobs(lab)


def last_step(agents):
    return max(int(step) for agent in agents for step in re.findall(r"took (\d+)", agent.out))


def kill(*agents):
    for agent in agents:
        agent.signal_all(signal.SIGSTOP)
    for agent in agents:
        process = psutil.Process(agent.pid)
        kill_all([process, *process.children(recursive=True)])


@pytest.mark.parametrize("has_serve", [False, True])
def test_sigterm_to_every_process_costs_no_step(lab, jobs, has_serve):
    if has_serve:
        lab.serve()
    agents = jobs.join("abc", nnodes=3) if has_serve else jobs.launch("abc")
    agents[0].wait_for("took 20\n")
    for agent in agents:
        agent.signal_all(signal.SIGTERM)
    for agent in agents:
        wait_until(lambda agent=agent: agent.popen.poll() is not None)
    step = last_step(agents)
    assert jobs.steps()[0] == step
    assert f"step {step} is on disk, in {jobs.folder}/step-{step}-" in agents[-1].err

    start, said = jobs.resumes_from("abc")
    assert start == step
    lines = rf"resuming from step {step}, written \S+ s ago.*generation 0.*step {step} from disk"
    assert re.search(lines, said, re.DOTALL)

    start, said = jobs.resumes_from("abc")
    assert start == 0
    assert "starting afresh, since the last run" in said


@pytest.mark.parametrize("how", ["stop", "drain"])
def test_an_operators_stop_returns_when_the_step_is_on_disk(lab, jobs, how):
    lab.serve()
    [agent] = jobs.join("a", "--nproc-per-node", 2, nnodes=1)
    agent.wait_for("took 20\n")
    assert lab.status(until=lambda status: status["snapshot"])["snapshot"]["disk"] is None
    lab.ask(how, "job", *["a"] * (how == "drain")).exits(0)
    kept, status = meshcoord.load_snapshot(jobs.folder), lab.status()
    assert kept.step == last_step([agent.exits(3)]) == status["snapshot"]["disk"]["step"]
    assert status["snapshot"]["disk"].keys() == {"step", "path", "seconds_ago"}
    assert sorted(kept.state) == ["own@rank0", "own@rank1", "same"]


def test_hosts_that_are_signalled_one_after_another_leave_the_last_step(lab, jobs):
    lab.serve()
    agents = jobs.join("abc", nnodes=3)
    agents[0].wait_for("took 20\n")
    for agent in agents:
        agent.signal(signal.SIGTERM)
        agent.exits(143)
    assert jobs.steps()[0] == last_step(agents)


def test_a_job_that_fails_for_good_goes_on_from_its_last_snapshot(jobs):
    jobs.set(crash=30)
    for agent in jobs.launch():
        agent.exits(1)
    assert jobs.resumes_from()[0] == 30


@pytest.mark.parametrize("victim", [0, 2])
def test_a_lost_hosts_part_is_written_from_its_copy_even_if_it_ran_the_coordinator(jobs, victim):
    jobs.set(hold=10)
    agents = jobs.launch("abc", "--join-timeout", 8, "--rdzv-conf=keep_alive_interval=1")
    status = ("status", "job", "--json")
    agents[0].wait_for("took 10\n")
    wait_until(lambda: '"copied_step": 10' in jobs.lab.coordinator(*status).exits(0).out)
    kill(agents.pop(victim))
    assert "step 10 is on disk" in "".join(agent.exits(1).err for agent in agents)
    assert jobs.resumes_from("abc")[0] == 10


def test_agents_that_are_killed_in_mid_write_leave_the_snapshot_before(lab, jobs):
    jobs.set(hold=5)
    agents = jobs.launch(every=0.1, frozen="b")
    jobs.write_until(5)
    jobs.set(freeze=1, hold=None)
    wait_until((lab.folder / "is-frozen").exists)
    kill(*agents)
    assert list(jobs.folder.glob(".scratch-*/part-00001.safetensors"))
    jobs.set(last=40)
    for agent in jobs.launch(every=0.1):
        assert agent.exits(0).facts[0]["start"] == 5
    assert len(jobs.steps()) in (1, 2)


def test_the_running_job_takes_the_disks_when_more_hosts_are_lost_than_there_are_copies(lab, jobs):
    lab.serve("--host-timeout", 2)
    jobs.set(hold=5)
    flags = ("--max-restarts", 1, "--snapshot-copies", 0, "--spares", 1)
    agents = dict(zip("abc", jobs.join("abc", *flags, every=0.1, frozen="abc"), strict=True))
    jobs.write_until(5)
    jobs.set(freeze=1, hold=9)
    status = lab.status(until=lambda status: status["snapshot"]["step"] == 9)
    kill(agents.pop(status["ranks"][1]["host"]))
    restored = lab.status(until=lambda status: status["restored"])["restored"]
    assert restored["message"].startswith(
        "restored step 5 from disk, since step 9 lacks the state of 1 of 2 hosts"
    )
    jobs.set(freeze=None, last=20, hold=None)
    for agent in agents.values():
        agent.exits(0)


def test_fast_steps_are_written_again_and_again_and_two_are_kept_with_one_copy_of_each_replica(
    jobs,
):
    size = 2_000_000
    agents = jobs.launch(
        "abc", "--nproc-per-node", 2, every=0.2, env={"SIZE": str(size), "ELASTIC": ""}
    )
    seen = set()
    wait_until(lambda: seen.update(jobs.steps()) or len(seen) >= 5)
    for agent in agents:
        agent.signal(signal.SIGTERM)
    for agent in agents:
        assert "warning" not in agent.exits(143).err
    assert {path.name[:5] for path in jobs.folder.iterdir()} == {"step-", "launc", ".owne"}
    for folder in (folders := list(jobs.folder.glob("step-*"))):
        written = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        assert 8 * size < written < 8.1 * size
    assert len(folders) == 2
    assert all(path.stat().st_mode & 0o077 == 0 for path in [jobs.folder, *jobs.folder.rglob("*")])

    step = jobs.steps()[0]
    assert jobs.resumes_from("ab", env={"SIZE": str(size), "ELASTIC": ""})[0] == step


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[int(at * len(data))] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: flip(max(folder.glob("*.safetensors"), key=os.path.getsize), 0.5),
            "damaged",
        ),
        (lambda folder: (folder / "part-00001.safetensors").unlink(), "is missing"),
        (lambda folder: flip(folder / "manifest.json", 0.7), "manifest.json is damaged"),
    ],
    ids=["byte", "file", "manifest"],
)
def test_a_damaged_snapshot_gives_way_to_the_older(jobs, damage, message):
    jobs.leave(5, 9)
    damage(next(jobs.folder.glob("step-9-*")))
    jobs.set(hold=12)
    agents = jobs.launch(every=0.1)
    jobs.write_until(12)
    assert agents[0].facts[0]["start"] == 5
    assert message in agents[0].err
    wait_until(lambda: list(jobs.folder.glob("set-aside/step-9-*")))
    assert jobs.steps() == [12, 5]


def test_snapshots_that_a_run_could_not_restore_are_moved_aside_and_not_deleted(jobs):
    jobs.leave(50, 60)
    for file in jobs.folder.glob("*/part-00001.json"):
        file.unlink()
    jobs.leave(3, 4)
    assert jobs.steps() == [4, 3]
    assert sorted(p.name[:7] for p in (jobs.folder / "set-aside").iterdir()) == [
        "step-50",
        "step-60",
    ]


def test_another_launch_is_refused_until_the_user_says_what_to_do(lab, jobs):
    jobs.leave(5)
    before = sorted(jobs.folder.glob("*/*"))
    for agent in jobs.launch(arguments=("--lr", "3")):
        assert not agent.is_refused("differed from this one in --lr").facts
    [*_, record] = sorted(lab.home.glob(".local/state/meshcoord/runs/*"))
    assert "differed from this one in --lr" in record.read_text()
    other = lab.meshrun("--snapshot-dir", jobs.folder, lab.write("other.py", "print('ran')"))
    other.is_refused("unfinished work, whose script was", "train.py", "--discard-snapshots")
    [changed] = jobs.launch("a", arguments=("--token", "secret"))
    changed.is_refused("differed from this one in --token")
    assert "ran" not in other.out
    assert sorted(jobs.folder.glob("*/*")) == before

    copy = shutil.copytree(jobs.folder, lab.folder / "copy")
    start, said = jobs.resumes_from("ab", "--discard-snapshots")
    assert (start, [p.name[:6] for p in (jobs.folder / "set-aside").iterdir()]) == (0, ["step-5"])
    assert "starting afresh" in said

    jobs.folder = copy
    (copy / "launches.json").unlink()
    assert jobs.resumes_from(arguments=("--token", "secret"), every=0.01)[0] == 5
    assert not any(b"secret" in file.read_bytes() for file in copy.rglob("*") if file.is_file())


def test_a_dry_run_a_crash_loop_and_a_host_without_the_folder_cost_nothing(lab, jobs):
    jobs.leave(30)
    for agent in jobs.launch(env={"DRY": ""}):
        agent.exits(0)
    for agent in jobs.launch("ab", "--max-restarts", 4, env={"BUG": ""}):
        assert not agent.exits(1).facts

    lab.serve()
    agents = [*jobs.join("a"), *jobs.join("b", "--snapshot-dir", "elsewhere")]
    for agent in agents:
        assert "can't read step 30 from" in agent.exits(1).err
        assert "took" not in agent.out
    assert jobs.resumes_from()[0] == 30


def test_a_run_that_finishes_from_its_own_newer_checkpoint_has_finished_the_snapshots_work(jobs):
    jobs.leave(5)
    jobs.set(checkpoint=7, last=-1)
    for agent in jobs.launch():
        agent.exits(0)
    jobs.set(checkpoint=None)
    assert jobs.resumes_from()[0] == 0


def test_a_stop_with_no_coordinator_is_written_while_the_workers_are_held(lab, jobs):
    serve = lab.serve()
    jobs.set(hold=5)
    agents = jobs.join("ab")
    for agent in agents:
        agent.wait_for("took 5\n")
    serve.signal(signal.SIGKILL)
    for agent in agents:
        agent.signal_all(signal.SIGTERM)
    wait_until(lambda: jobs.steps() == [5])
    assert "has named no step" not in agents[0].err


def test_a_launch_that_discards_takes_over_no_abandoned_run(lab, jobs):
    lab.serve("--host-timeout", 1)
    jobs.set(hold=5)
    [first] = jobs.join("a", "--max-restarts", 3, nnodes=1, every=0.1)
    jobs.write_until(5)
    kill(first)
    [second] = jobs.join("a", "--max-restarts", 3, "--discard-snapshots", nnodes=1, every=0.1)
    assert second.wait_for_facts(1)[0]["start"] == 0


def test_an_operators_discard_also_holds_for_the_next_launch(lab, jobs):
    lab.serve()
    jobs.set(hold=5)
    [agent] = jobs.join("a", nnodes=1, every=0.1)
    jobs.write_until(5)
    jobs.set(hold=0)
    lab.ask("restart", "job", "--discard-snapshots").exits(0)
    assert agent.wait_for_facts(2)[1]["start"] == 0
    wait_until(lambda: not jobs.steps())
    lab.ask("stop", "job").exits(0)
    assert not jobs.steps()


def test_a_second_job_on_the_folder_is_refused_and_the_first_goes_on(lab, jobs):
    jobs.set(hold=5)
    [first] = jobs.launch("a", every=0.1)
    jobs.write_until(5)
    [second] = jobs.launch("a", "--discard-snapshots")
    second.is_refused(f"{jobs.folder} is in use by job job, run ")
    jobs.write_until(8)
    assert (jobs.steps(), second.facts) == ([8, 5], [])
    assert "warning" not in first.err


def test_a_lost_host_that_is_still_writing_spoils_nothing_of_the_next_run(lab, jobs):
    jobs.set(hold=5)
    [lost] = jobs.launch("a", every=0.1, frozen="a")
    jobs.write_until(5)
    jobs.set(freeze=1, hold=7)
    wait_until((lab.folder / "is-frozen").exists)
    lost.signal_all(signal.SIGSTOP)
    owner = (jobs.folder / ".owner").read_text()
    jobs.launch("a", arguments=["--other"])[0].is_refused("--other")
    assert (jobs.folder / ".owner").read_text() == owner

    jobs.set(hold=20)
    [new] = jobs.launch("a", every=0.1)
    jobs.write_until(20)
    new.signal(signal.SIGTERM)
    assert new.exits(143).facts[0]["start"] == 5
    before = jobs.steps()
    jobs.set(freeze=None, hold=30)
    lost.signal_all(signal.SIGCONT)
    lost.wait_for("a snapshot was not written to disk: on a, .* is in use by job")
    lost.signal(signal.SIGTERM)
    lost.exits(143)
    assert jobs.steps() == before


def test_a_frozen_file_system_holds_up_neither_training_nor_a_restart(lab, jobs):
    jobs.set(hold=5)
    flags = ("--max-restarts", 1, "--shutdown-timeout", 1)
    a, b = jobs.launch("ab", *flags, every=0.1, frozen="ab")
    jobs.write_until(5)
    jobs.set(freeze=1, hold=100)
    b.wait_for("is slow to answer")
    b.wait_for("took 100\n")
    os.kill(b.facts[0]["pid"], signal.SIGKILL)
    assert b.wait_for_facts(2)[1]["start"] == 100
    assert jobs.steps() == [5]
    jobs.set(freeze=None)
    a.wait_for("the grace period may be too short")
    jobs.write_until(110)


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", folder]).returncode:
        pytest.skip("can't mount a file system")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_costs_neither_the_older_snapshot_nor_the_job(jobs):
    with small_disk(jobs.folder):
        jobs.set(hold=5)
        a, b = jobs.launch(every=0.1)
        jobs.write_until(5)
        steps, filler = jobs.steps(), jobs.folder / "filler"
        filler.write_bytes(bytes(shutil.disk_usage(jobs.folder).free - 2**18))
        jobs.set(hold=9)
        b.wait_for("not written to disk: .* No space left on device. The folder still has step 5")
        b.wait_for("took 9\n")
        assert jobs.steps() == steps
        filler.unlink()
        jobs.write_until(12)
        kill(a, b)


@pytest.mark.parametrize("ending", ["failure", "SIGTERM", "success"])
def test_without_the_flag_a_job_says_which_step_goes_with_it(lab, jobs, ending):
    jobs.set(**{{"failure": "crash", "SIGTERM": "hold", "success": "last"}[ending]: 7})
    agent = lab.meshrun(jobs.script)
    agent.wait_for("took 7\n")
    if ending == "SIGTERM":
        agent.signal(signal.SIGTERM)
    agent.exits({"failure": 1, "SIGTERM": 143, "success": 0}[ending])
    said = re.search("the snapshot of step 7 is only in memory.*--snapshot-dir", agent.err)
    assert bool(said) == (ending != "success")


def test_a_folder_that_cant_be_used_is_refused_before_any_worker_starts(lab, jobs):
    lab.write("file", "")
    for folder, phrase in (("file/kept", "can't use --snapshot-dir"), ("s3://b/k", "a folder")):
        assert not lab.meshrun("--snapshot-dir", folder, jobs.script).is_refused(phrase).facts
    lab.meshrun("--discard-snapshots", jobs.script).is_refused("needs --snapshot-dir")

    jobs.leave(5)
    [manifest] = jobs.folder.glob("step-5-*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    jobs.launch("a")[0].is_refused("has format 2")
