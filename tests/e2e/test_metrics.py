import os
import re
import signal
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import DIRECT, ROOT, wait_until


def scrape(url):
    families = text_string_to_metric_families(DIRECT.open(f"{url}/metrics").read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("meshcoord_"), *s.labels.values()): s.value for s in samples}


def test_metrics_need_no_token_tell_a_jobs_story_and_never_grow(lab):
    url = lab.serve("--http", "127.0.0.1:0").wait_for(r"http://[^/]+")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        DIRECT.open(url)
    idle = scrape(url)
    script = lab.script("""
        import cues, meshcoord
        meshcoord.init(groups=False)
        cues.wait("finish")
    """)
    flags = ("--max-restarts", 1, "--hang-timeout", 600)  # So a first step is expected.
    agents = lab.agents(*flags, script)
    victim = lab.status(until=lambda s: s["generations"][-1]["initialized"])["ranks"][0]["pid"]
    agents.append(lab.agent("c", *flags, script))
    agents[-1].wait_for("as a spare")
    os.kill(victim, signal.SIGKILL)
    lab.status(until=lambda s: s["generation"] and s["generations"][-1]["initialized"])
    wait_until(lambda: scrape(url)["step_age_seconds",] > 0)

    busy = scrape(url)
    expected = {
        ("jobs", "running"): 1,
        ("hosts", "active"): 2,
        ("hosts", "spare"): 1,
        ("restarts_total", "signal"): 1,
        ("restarts_total", "oom"): 0,
        ("startup_seconds_count", "initialized"): 1,
        ("recovery_seconds_count", "started"): 1,
        ("leader",): 1,
        ("store_up",): 1,
    }
    assert expected.items() <= busy.items()
    seconds = {key[1]: value for key, value in busy.items() if key[0] == "job_seconds_total"}
    assert busy["running_ratio",] == pytest.approx(seconds["running"] / sum(seconds.values()))
    assert 0 < busy["running_ratio",] < 1
    assert busy["store_commit_seconds_count",] > 0

    lab.cue("finish")
    assert all(agent.exits(0) for agent in agents)
    ended = scrape(url)
    assert (ended["ended_jobs_total", "succeeded"], ended["hosts", "active"]) == (1, 0)
    assert ended.keys() == idle.keys()

    manual = (ROOT / "docs/json.md").read_text()
    names = {name for name, *_ in ended if not name.startswith("process_")}
    for name in names:
        stem = re.sub("_(bucket|count|sum)$", "", name)
        assert f"`meshcoord_{stem}`" in manual
    alerts = (ROOT / "deploy/prometheus/alerts.yaml").read_text()
    assert set(re.findall(r"meshcoord_(\w+)", alerts)) <= names
