"""How Jobs are told apart, and how they end."""

import pytest

from tests.kubernetes.namespace import container_of, pod_of, step_of

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

WORKS = "import cues; print('working'); cues.wait('finish')"
SAVES = """
    import time, cues, meshcoord
    session = meshcoord.init()
    print("working in generation", session.generation)
    for step in range(10**4):
        session.step(step), time.sleep(0.1)
        if session.should_stop:
            print("saving"), cues.wait("saved")
            break
"""


def without_variables(job, *names):
    container = container_of(job)
    container["env"] = [each for each in container["env"] if each["name"] not in names]
    return job


def exit_codes(team):
    states = (each["state"] for pod in team.pods() for each in pod["status"]["containerStatuses"])
    return [state["terminated"]["exitCode"] for state in states if "terminated" in state]


@pytest.mark.parametrize("source", ["the manifest", "the service account", "DNS"])
def test_one_manifest_in_two_namespaces_is_two_jobs(team, new_namespace, source):
    other, token = new_namespace(), f"--from-literal=token={team.coordinator('token').strip()}"
    other.kubectl("create", "secret", "generic", "meshcoord-token", token)
    for each in (team, other):
        job = each.job(WORKS, f"--coordinator=meshcoord.{team.name}:29400")
        if source != "the manifest":
            without_variables(job, "POD_NAMESPACE", "JOB_UID")
        pod_of(job)["automountServiceAccountToken"] = source == "the service account"
        each.apply(job)
    for each in (team, other):
        each.wait_for("working", times=2)
        team.status(f"example.{each.name}", until=lambda status: len(status["hosts"]) == 3)
    assert "several namespaces" in team.coordinator("stop", "example", check=False)
    team.cue("finish")
    assert team.ending_of() == "Complete"
    assert team.status(f"example.{other.name}")["phase"] == "running"


@pytest.mark.parametrize(
    ("flags", "untold"),
    [([], []), (["--max-restarts=7"], []), ([], ["JOB_UID"])],
    ids=["as it was", "with another flag", "with no uid"],
)
def test_a_job_that_is_made_again_while_it_saves_starts_when_that_is_done(team, flags, untold):
    team.apply(without_variables(team.job(SAVES), *untold))
    old = team.status(until=step_of)
    team.kubectl("delete", "job", "example")
    team.wait_for("saving", times=2)
    team.apply(without_variables(team.job(SAVES, *flags), *untold))
    team.wait_for("has yet to end", times=3)
    assert team.status()["run_id"] == old["run_id"]
    team.cue("saved")
    new = team.status(until=lambda status: status["run_id"] != old["run_id"] and step_of(status))
    assert (new["generation"], team.status(old["run_id"])["phase"]) == (0, "stopped")
    assert "failed" not in team.get("job", "example")["status"]


@pytest.mark.parametrize(
    ("script", "flag", "message"),
    [
        ("import argparse; argparse.ArgumentParser().error('no --lr')", "", "error: no --lr"),
        ("import os; os.kill(os.getpid(), 9)", "", "killed by SIGKILL"),
        ("", "--max-restart-count=3", "No such option"),
    ],
    ids=["exit code 2", "SIGKILL", "a wrong flag"],
)
def test_a_job_that_no_other_pod_could_mend_fails_at_once(team, script, flag, message):
    team.apply(team.job(script, flag or "--max-restarts=1"))
    assert team.ending_of() == "Failed"
    assert team.kubectl("get", "events").count("Created pod: example-") == 3
    assert (
        message
        in team.kubectl("describe", "pods", "--selector=job-name=example").partition("Message:")[2]
    )


def test_a_sick_node_costs_only_a_spare(team):
    job = team.job(WORKS)
    container = container_of(job)
    container["args"][1] = "--no-warm"
    device = "[ $JOB_COMPLETION_INDEX = 0 ] && device=cuda || device=cpu"
    container["command"] = ["sh", "-c", f'{device}; exec meshrun --device=$device "$@"', "sh"]
    team.apply(job)
    team.wait_for("working", times=2)
    team.until(lambda: exit_codes(team) == [2, 2], "a second try")
    assert "cuda devices were asked for" in team.kubectl("describe", "pods")
    team.cue("finish")
    assert team.ending_of() == "Complete"


def test_an_upload_that_the_script_leaves_running_finishes(team):
    script = """
        import os, subprocess
        upload = "import cues; cues.wait('network'); cues.give('uploaded')"
        if os.environ["RANK"] == "0":
            subprocess.Popen(["python", "-c", upload], start_new_session=True)
    """
    team.apply(team.job(script))
    team.wait_for("waiting up to 300 s for what the script has left running: python")
    team.wait_for("waiting for the other hosts")
    assert exit_codes(team) == []
    team.cue("network")
    assert (team.ending_of(), (team.folder / "uploaded").exists()) == ("Complete", True)


def test_an_operators_stop_fails_the_job_and_says_so(team):
    team.apply(team.job(WORKS))
    team.wait_for("working", times=2)
    team.coordinator("stop", "example")
    assert team.ending_of() == "Failed"
    assert "an operator" in team.kubectl("describe", "pods", "--selector=job-name=example")
