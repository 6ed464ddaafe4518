"""The page, in a real Chromium. With SCREENSHOTS set to a folder, it leaves pictures there."""

import os
import re
import shutil
import signal

import pytest

from tests.support.harness import PATIENCE, ROOT

pytestmark = pytest.mark.ecosystem
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

# Chromium would otherwise look for its makers' servers.
OFFLINE = (
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--no-proxy-server", "--disable-quic", "--disable-gpu", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium isn't installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE)
        page, mishaps = browser.new_page(viewport={"width": 1280, "height": 600}), []
        page.on("pageerror", lambda error: mishaps.append(error))
        page.on("dialog", lambda dialog: mishaps.append(dialog.message))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or mishaps.append(r.url))
        yield page
        browser.close()
    assert not mishaps


def picture(page, name):
    """Without the traceback at the bottom, which has this machine's paths."""
    if folder := os.environ.get("SCREENSHOTS"):
        height = page.evaluate("document.getElementById('failure').offsetTop") or 600
        clip = {"x": 0, "y": 0, "width": 1280, "height": height}
        page.screenshot(path=f"{folder}/{name}.png", full_page=True, clip=clip)


def point_at_last_cell(page):
    """By what is drawn, as a person would."""
    x, y = page.eval_on_selector(
        "#grid",
        """(canvas) => {
        const { width, height } = canvas;
        const pixels = canvas.getContext("2d").getImageData(0, 0, width, height).data;
        const last = pixels.findLastIndex((value, index) => index % 4 === 3 && value === 255 &&
            pixels[index - 2] > pixels[index - 3] + 50) >> 2;
        return [last % width, Math.floor(last / width)];
    }""",
    )
    page.hover("#grid", position={"x": x - 1, "y": y - 1})


def test_the_link_signs_in_and_the_page_follows_a_real_job(lab, page):
    coordinator = lab.serve("--http", "127.0.0.1:0")
    link = coordinator.wait_for(r"open (http\S+)")
    assert lab.coordinator("token").exits(0).out.strip() not in coordinator.err
    for wrong in (link.partition("?")[0], link[:-1]):
        assert page.goto(wrong).status == 401
    expect(page.locator("body")).to_contain_text("open the link that")
    page.goto(link)
    assert "key" not in page.url
    expect(page.locator("#empty")).to_be_visible()

    script = lab.script("""
        import os, time, meshcoord, torch
        with meshcoord.init() as session:
            while True:
                if (session.generation, session.rank) == (1, 5) and os.path.exists("raise"):
                    raise ValueError("batch 1207 has a NaN")
                torch.distributed.all_reduce(torch.ones(1))
                session.step()
                time.sleep(0.2)
    """)
    flags = (
        "--nproc-per-node",
        4,
        "--mesh",
        "dp=-1,tp=4",
        "--max-restarts",
        3,
        "--topology",
        "z1/r1",
    )
    lab.agent("node01", *flags, script, job="gpt", nnodes=3)
    expect(page.locator("#reason")).to_contain_text("waiting for 2 more hosts")
    picture(page, "waiting")
    agents = [lab.agent(f"node0{n}", *flags, script, job="gpt", nnodes=3) for n in (2, 3)]
    expect(page.locator("#legend")).to_contain_text("12 initialized")
    for number in (4, 5):
        lab.agent(f"node0{number}", *flags, script, job="gpt", nnodes=3).wait_for("as a spare")
    agents[1].signal(signal.SIGKILL)
    expect(page.locator("#generations")).to_contain_text("host node03 was lost")
    lab.status("gpt", until=lambda status: status["generation"] and status["progress"])
    lab.cue("raise")
    expect(page.locator("#verdict")).to_contain_text('raise ValueError("batch 1207 has a NaN")')
    lab.status("gpt", until=lambda status: status["generation"] == 2 and status["progress"])
    expect(page.locator("#figures")).to_contain_text("Steps a second")
    expect(page.locator("#generations tr").nth(2)).to_contain_text(re.compile(r"exception.*\d s"))

    point_at_last_cell(page)
    for fact in ("Rank 11", "dp=2,tp=3", "node04 in z1/r1", "gloo", "Group tp4 ranks, split"):
        expect(page.locator("#rank")).to_contain_text(fact)
    picture(page, "page")

    coordinator.signal(signal.SIGKILL)
    expect(page.locator("#trouble")).to_contain_text("can't reach the coordinator")
    lab.serve("--http", re.search(r"//([^/]+)", link)[1])
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_slow_rank_and_a_stall_are_shown(lab, page):
    page.goto(lab.serve("--http", "127.0.0.1:0").wait_for(r"open (http\S+)"))
    script = lab.script("""
        import os, time, cues, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        while not (dist.get_rank() and os.path.exists("hang")):
            time.sleep(0.02 + 0.02 * dist.get_rank())
            dist.barrier(), optimizer.step()
        cues.wait("never")
    """)
    lab.agents(script)
    expect(page.locator("#stragglers")).to_contain_text("rank 1 on host b is")
    assert "slow   rank 1 on host b" in lab.ask("status", "job").exits(0).out
    lab.cue("hang")
    lab.status(until=lambda status: status["stuck"])
    expect(page.locator("#reason")).to_contain_text("rank 0 waits in barrier")
    expect(page.locator("#legend")).to_contain_text("what the others wait for")
    picture(page, "stuck")


def test_names_and_tracebacks_stay_text(lab, page):
    page.goto(lab.serve("--http", "127.0.0.1:0").wait_for(r"open (http\S+)"))
    lab.agent("a", lab.script(""), job="other", nnodes=1).exits(0)
    expect(page.locator("#name")).to_have_text("other")
    name = f"{MARKUP}/../#?&%"
    script = lab.script(f"raise ValueError({MARKUP!r})")
    lab.agent(MARKUP, "--topology", MARKUP, script, job=name, nnodes=1).exits(1)
    page.locator("#jobs a", has_text=name).click()
    page.fill("#find", "0")
    for part in ("name", "reason", "advice", "hosts", "generations", "verdict", "rank"):
        expect(page.locator(f"#{part}")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    picture(page, "failed")


def test_one_rank_in_32768_can_be_seen_and_pointed_at(lab, page):
    variables = {"MESHCOORD_TOKEN": "token", "PYTHONPATH": str(ROOT)}
    # The test may have less than two cores for 4,096 connections and a browser.
    coordinator = lab.serve("--http", "127.0.0.1:0", "--host-timeout", 600, env=variables)
    script = lab.script("""
        import asyncio, gc, resource, sys, cues
        from tests.support.swarm import Swarm

        async def main():
            await (swarm := Swarm(sys.argv[1], 4096)).join()
            await swarm.all_have("generation 0")
            for host in swarm.hosts:
                host.come_through_init()
            await asyncio.to_thread(cues.wait, "fail")
            swarm.hosts[1234].is_deaf = True
            swarm.hosts[3000].fail()
            await asyncio.to_thread(cues.wait, "never")

        gc.disable()
        resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192))
        asyncio.run(main())
    """)
    lab.python(script, lab.address, env=variables)
    page.goto(coordinator.wait_for(r"open (http\S+)"))
    expect(page.locator("#legend")).to_have_text("32,768 initialized")
    point_at_last_cell(page)
    expect(page.locator("#rank")).to_contain_text("Rank 32767")

    lab.cue("fail")
    expect(page.locator("#reason")).to_have_text("waiting for workers to exit on node1234")
    expect(page.locator("#hosts")).to_contain_text("node[0000-1233,1235-4095]")
    page.fill("#find", "24000")
    expect(page.locator("#rank")).to_contain_text("Rank 24000failed")
    assert page.locator("*").count() < 500
    picture(page, "large")
    shown = lab.ask("status", "job", env=variables).exits(0).out
    assert "1 stopping: node1234" in shown
    assert len(shown.splitlines()) < 12


def test_the_snapshot_and_what_a_failure_cost_are_shown(lab, page):
    page.goto(lab.serve("--http", "127.0.0.1:0").wait_for(r"open (http\S+)"))
    script = lab.script("""
        import cues, meshcoord
        session = meshcoord.init(groups=False)
        if session.restore({}):
            cues.wait("end")
        session.snapshot(4, {}), session.step(7), session.barrier()
        cues.wait("fail")
        raise ValueError
    """)
    lab.agents("--max-restarts", 1, script)
    expect(page.locator("#figures")).to_contain_text(
        re.compile("step 4, .* copied to 1 other host")
    )
    lab.cue("fail")
    for part in ("#figures", "#verdict"):
        expect(page.locator(part)).to_contain_text(
            "step 4 from each host's own memory; 3 steps lost"
        )
    expect(page.locator("#generations tr").nth(2).locator("td").nth(5)).to_have_text("3")
    picture(page, "snapshots")
