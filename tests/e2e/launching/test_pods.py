"""Agents with a Kubernetes pod's variables. tests/kubernetes has the same on a real cluster."""

import signal

import psutil
import pytest

from meshcoord_agent.config import pod
from tests.support.network import why_unavailable

pytestmark = pytest.mark.frameworks(False)

AS_PID_1 = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
WORKS = "import cues; print('working'); cues.wait('finish')"
UPLOADS = """
    import os, subprocess, sys
    upload = "import cues; cues.wait('network'); cues.give('uploaded')"
    if os.environ["RANK"] == "0":
        subprocess.Popen([sys.executable, "-c", upload], start_new_session=True)
"""


def variables(index=0, namespace="default", uid="first"):
    """An index that is a word is the suffix of a pod whose Job isn't indexed."""
    ours = {"HOSTNAME": f"gpt-{index}", "JOB_UID": uid}
    ours |= {"JOB_COMPLETION_INDEX": str(index)} if isinstance(index, int) else {}
    return ours | {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "POD_NAMESPACE": namespace}


def start(lab, *arguments, nnodes=1, first=(), **settings):
    flags = ("--coordinator", lab.address, "--no-warm", *(["--nnodes", nnodes] if nnodes else []))
    return lab.start(*first, "meshrun", *flags, *arguments, env=variables(**settings))


def test_one_manifest_in_two_namespaces_is_two_jobs(lab):
    lab.serve()
    (ours := start(lab, lab.script(WORKS), namespace="ours")).wait_for("working")
    assert lab.status("gpt")["job"] == "gpt.ours"
    (theirs := start(lab, "train.py", namespace="theirs", uid="second")).wait_for("working")
    lab.ask("stop", "gpt").is_refused("several namespaces", "gpt.ours", "gpt.theirs")
    lab.cue("finish")
    ours.exits(0), theirs.exits(0)


@pytest.mark.parametrize("nnodes", [1, None])
def test_each_pod_of_a_sweep_is_a_job_and_none_is_a_spare(lab, nnodes):
    lab.serve()
    pods = [start(lab, lab.script(WORKS), nnodes=nnodes, index=index) for index in (0, 1)]
    pods[0].wait_for("working"), pods[1].wait_for("working")
    assert [lab.status(job)["job"] for job in ("gpt", "gpt_1")] == ["gpt.default", "gpt_1.default"]
    lab.cue("finish")
    pods[0].exits(0), pods[1].exits(0)


@pytest.mark.parametrize("uid", ["first", ""])
def test_pods_with_no_index_take_turns_under_one_name(lab, uid):
    lab.serve()
    start(lab, lab.script(WORKS), index="b2c4d", uid=uid).wait_for("working")
    (second := start(lab, "train.py", index="x7k9z", uid=uid)).wait_for("this one runs after it")
    lab.cue("finish")
    assert "working" in second.exits(0).out


def test_a_new_pod_that_is_still_at_an_earlier_script_takes_no_rank(lab):
    lab.serve()
    pods = [start(lab, lab.script(WORKS), index, nnodes=2, index=index) for index in (0, 1)]
    pods[0].wait_for("working"), pods[1].wait_for("working")
    (lab.folder / "prepare").mkdir(), (lab.folder / "prepare/train.py").touch()
    assert "its first command" in start(lab, "prepare/train.py", nnodes=2, index=2).exits(2).err
    mended = lab.script(f"{WORKS}  # mended")
    start(lab, mended, "--resume", nnodes=2, index=2).wait_for("as a spare")


def test_a_job_that_is_made_again_starts_when_the_old_one_has_ended(lab):
    lab.serve()
    (old := start(lab, lab.script(WORKS))).wait_for("working")
    hasty = start(lab, "--join-timeout", 0.5, "train.py", uid="second")
    assert "coordinator serve" not in hasty.exits(1).err
    (new := start(lab, "--max-restarts", 7, "train.py", uid="second")).wait_for("has yet to end")
    old.signal(signal.SIGTERM)
    old.exits(143), new.wait_for("working")
    lab.cue("finish")
    assert "generation 0" in new.exits(0).err


@pytest.mark.parametrize(
    ("script", "flags", "code"),
    [
        ("raise SystemExit(2)", [], 1),
        ("import os; os.kill(os.getpid(), 9)", [], 1),
        ("raise SystemExit(42)", [], 42),
        ("", ["--no-such-flag"], 1),
        ("", ["--devices-per-host", 0], 1),
        ("", ["--device", "cuda"], 2),
    ],
)
def test_only_a_pod_that_another_could_better_asks_to_be_replaced(lab, script, flags, code):
    lab.meshrun("--no-warm", *flags, lab.script(script), env=variables()).exits(code)


def test_no_host_exits_before_an_upload_has_ended_and_a_spare_is_the_last(lab):
    if why := why_unavailable():
        pytest.skip(why)
    lab.serve()
    ranked = [start(lab, lab.script(UPLOADS), nnodes=2, index=index) for index in (0, 1)]
    ranked[0].wait_for("waiting up to 900 s for what the script has left running: python")
    (spare := start(lab, "train.py", nnodes=2, index=2, first=AS_PID_1)).wait_for("as a spare")
    (with_more_to_do := start(lab, "train.py", nnodes=2, index=3)).wait_for("as a spare")
    assert lab.status("gpt")["phase"] == "running"
    lab.cue("network")
    ranked[0].exits(0), ranked[1].exits(0), with_more_to_do.exits(0)
    assert (lab.folder / "uploaded").exists()
    spare.wait_for("the job has succeeded")
    assert spare.popen.poll() is None
    psutil.Process(spare.popen.pid).children()[0].terminate()
    spare.exits(0)


@pytest.mark.parametrize("place", ["a container", "a Slurm task"])
def test_the_wait_for_an_upload_has_its_limit_wherever_an_exit_would_kill_it(lab, place):
    if place == "a container" and (why := why_unavailable()):
        pytest.skip(why)
    first = ("sh", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "sh")
    if place == "a container":
        first = AS_PID_1
    flags = ("--no-warm", "--shutdown-timeout", 0.5, lab.script(UPLOADS))
    assert "we wait no longer" in lab.start(*first, "meshrun", *flags).exits(0).err
    lab.cue("network")


def test_the_namespace_is_found_with_no_word_in_the_manifest(tmp_path, monkeypatch):
    account, resolver = tmp_path / "namespace", tmp_path / "resolv.conf"
    monkeypatch.setattr(pod, "_NAMESPACE_FILE", account)
    monkeypatch.setattr(pod, "_RESOLVER_FILE", resolver)
    inside = variables(namespace="")
    assert pod.find_namespace(inside) == ""
    resolver.write_text("nameserver 10.96.0.10\nsearch team-a.svc.cluster.local svc.cluster.local")
    assert pod.find_namespace(inside) == "team-a"
    account.write_text("team-b")
    assert (pod.find_namespace(inside), pod.find_namespace({})) == ("team-b", "")


def test_a_long_verdict_keeps_its_beginning_in_the_pods_status(tmp_path, monkeypatch):
    (log := tmp_path / "termination-log").touch()
    monkeypatch.setattr(pod, "_TERMINATION_LOG", log)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    pod.leave_message("the cause\n" + "a line\n" * 1000)
    assert (log.read_text()[:9], log.stat().st_size) == ("the cause", 4096)
