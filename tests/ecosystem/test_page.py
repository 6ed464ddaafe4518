"""The page, in a real Chromium. With SCREENSHOTS set to a folder, it leaves pictures there."""

import gzip
import os
import re
import shutil
import signal
import time
from urllib.parse import urljoin

import pytest

from tests.support.harness import PATIENCE, ROOT, wait_until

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
ALL_FITS = """() => [...document.querySelectorAll("main, main :is(section, pre), form")].every(
    (e) => e.scrollWidth <= e.clientWidth && e.getBoundingClientRect().right <= innerWidth
)"""
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium isn't installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE)
        page, mishaps = browser.new_context(viewport={"width": 1280, "height": 600}).new_page(), []
        page.on("pageerror", lambda error: mishaps.append(error))
        page.on("dialog", lambda dialog: mishaps.append(dialog.message))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or mishaps.append(r.url))
        yield page
        browser.close()
    assert not mishaps


def picture(page, name):
    """Wide and light, and narrow and dark. At either width, nothing may lie beyond the edge."""
    for suffix, width, scheme in (("-narrow", 390, "dark"), ("", 1280, "light")):
        page.set_viewport_size({"width": width, "height": 600})
        page.emulate_media(color_scheme=scheme)
        wait_until(lambda: page.evaluate(ALL_FITS), "the page to fit")
        if folder := os.environ.get("SCREENSHOTS"):
            page.wait_for_timeout(1500)  # The chart is drawn anew at the next update.
            page.screenshot(path=f"{folder}/{name}{suffix}.png", full_page=True)


def serve(lab, *flags, **settings):
    """The coordinator, and the link that it prints."""
    coordinator = lab.serve("--http", "127.0.0.1:0", *flags, **settings)
    return coordinator, coordinator.wait_for(r"open (http\S+)")


def serve_again(lab, link):
    return lab.serve("--http", re.search(r"//([^/]+)", link)[1])


def point_at_last_cell(page, is_amber=False):
    """The last green one, or amber one: by what is drawn, as a person would."""
    x, y = page.eval_on_selector(
        "#grid",
        """(canvas, isAmber) => {
        const { width, height } = canvas;
        const pixels = canvas.getContext("2d").getImageData(0, 0, width, height).data;
        const last = pixels.findLastIndex((value, index) => index % 4 === 3 && value === 255 &&
            pixels[index - 2] > pixels[index - (isAmber ? 1 : 3)] + 50) >> 2;
        return [last % width, Math.floor(last / width)];
    }""",
        is_amber,
    )
    page.hover("#grid", position={"x": x - 1, "y": y - 1})


def test_the_link_signs_in_and_the_page_follows_a_real_job(lab, page):
    coordinator, link = serve(lab)
    assert lab.coordinator("token").exits(0).out.strip() not in coordinator.err
    for wrong in (link.partition("?")[0], link[:-1]):
        assert page.goto(wrong).status == 401
    expect(page.locator("body")).to_contain_text("open the link that")
    expect(page.locator("#trouble")).to_contain_text("That link is cut short")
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
    for part in ("#host-events", "#verdict"):
        expect(page.locator(part)).to_contain_text("node03 had ranks 8-11, now on node04")
    lab.status("gpt", until=lambda status: status["generation"] and status["progress"])
    lab.cue("raise")
    expect(page.locator("#verdict")).to_contain_text('raise ValueError("batch 1207 has a NaN")')
    lab.status("gpt", until=lambda status: status["generation"] == 2 and status["progress"])
    expect(page.locator("#figures")).to_contain_text("Steps a second")
    expect(page.locator("#generations tr").nth(2)).to_contain_text(re.compile(r"exception.*\d s"))
    expect(page.locator("#figures")).to_contain_text(re.compile(r"Goodput[^%]*\d%"))
    expect(page.locator("#steps line")).to_have_count(2)
    expect(page.locator("#steps polyline").first).to_be_attached()

    # The figures change at every update.
    select = (
        "(figures) => getSelection().selectAllChildren(figures.firstChild) ?? figures.innerText"
    )
    before = page.eval_on_selector("#figures", select)
    wait_until(lambda: page.inner_text("#figures") != before)
    assert "dp=3,tp=4" in page.evaluate("String(getSelection())")
    page.evaluate("getSelection().empty()")

    point_at_last_cell(page)
    for fact in ("Rank 11", "dp=2,tp=3", "node04 in z1/r1", "gloo", "Group tp4 ranks, split"):
        expect(page.locator("#rank")).to_contain_text(fact)
    picture(page, "page")
    expect(page.locator("#timeline-legend")).to_contain_text("down: host lost")
    expect(page.locator("#steps path").first).to_be_attached()

    page.fill("#find", "5")
    expect(page.locator("#rank")).to_contain_text("Rank 5")
    page.select_option("#generation", "1")
    page.fill("#token", lab.coordinator("token").exits(0).out)
    page.keyboard.press("Enter")
    expect(page.locator("#output")).to_contain_text(re.compile("generation 1 .*has a NaN", re.S))

    page.locator("#generations").scroll_into_view_if_needed()
    coordinator.signal(signal.SIGKILL)
    expect(page.locator("#trouble")).to_contain_text("can't reach the coordinator")
    expect(page.locator("#trouble")).to_be_in_viewport()
    expect(page).to_have_title("gpt: out of contact · meshcoord")
    serve_again(lab, link)
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_slow_rank_and_a_stall_are_shown(lab, page):
    page.goto(serve(lab)[1])
    script = lab.script(f"""
        import os, time, cues, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("rank", dist.get_rank(), "is \\x1b[1m{MARKUP}")
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        while not (dist.get_rank() and os.path.exists("hang")):
            time.sleep(0.02 + 0.02 * dist.get_rank())
            dist.barrier(), optimizer.step()
        cues.wait("never")
    """)
    lab.agents(script)
    expect(page.locator("#stragglers")).to_contain_text("rank 1 on host b is")
    assert "slow   rank 1 on host b" in lab.ask("status", "job").exits(0).out
    expect(page.locator("#legend")).to_contain_text(
        re.compile(r"1 at the usual.*1 over \d+% slower")
    )
    picture(page, "slow")
    lab.cue("hang")
    lab.status(until=lambda status: status["stuck"])
    expect(page.locator("#reason")).to_contain_text("rank 0 waits in barrier")
    expect(page.locator("#legend")).to_contain_text("1 blocked1 hung")
    expect(page.locator("#rank")).to_contain_text(re.compile(r"Rank 1hung.*barrier.*cues.py:\d"))
    expect(page.locator("#figures")).not_to_contain_text("Steps a second")

    # The link is in the coordinator's log, so it opens neither of these.
    for what in ("stack", "log"):
        assert page.request.get(urljoin(page.url, f"_page/{what}?job=job&rank=1")).status == 403
    # The pointer crosses another rank on its way to the button.
    point_at_last_cell(page, is_amber=True)
    expect(page.locator("#rank")).to_contain_text(re.compile("Rank 0.*Click for its stack"))
    page.hover("#hosts")
    page.click("text=Live stack")
    page.fill("#token", lab.coordinator("token").exits(0).out)
    page.keyboard.press("Enter")
    expect(page.locator("#output")).to_contain_text('cues.wait("never")')
    picture(page, "stuck")
    page.click("button[value=log]")
    expect(page.locator("#output")).to_contain_text(f"rank 1 is {MARKUP}")


def test_a_profile_is_saved_with_the_token(lab, page):
    page.goto(serve(lab)[1])
    script = """
        import time, torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        while True:
            time.sleep(0.05), optimizer.step(), print("stepped")
    """
    lab.agent("a", lab.script(script), nnodes=1).wait_for("stepped")
    page.fill("#find", "0")
    page.click("button[value=profile]")
    page.fill("#token", lab.coordinator("token").exits(0).out)
    page.keyboard.press("Enter")
    with page.expect_download() as download:
        page.click("text=job-rank0.json.gz")
    assert b"Optimizer.step#SGD.step" in gzip.decompress(download.value.path().read_bytes())


def test_names_and_tracebacks_stay_text(lab, page):
    page.goto(serve(lab)[1])
    lab.agent("a", lab.script(""), job="other", nnodes=1).exits(0)
    expect(page.locator("#name")).to_have_text("other")
    name = f"{MARKUP}/../#?&%"
    script = lab.script(f"raise ValueError({MARKUP!r})")
    lab.agent(MARKUP, "--topology", MARKUP, script, job=name, nnodes=1).exits(1)
    page.locator("#jobs a", has_text=name).click()
    expect(page.locator("#name")).to_have_text(name)  # Another job's arrival clears the search.
    page.fill("#find", "0")
    for part in ("reason", "advice", "hosts", "generations", "verdict", "rank"):
        expect(page.locator(f"#{part}")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    picture(page, "failed")


@pytest.mark.long
@pytest.mark.alone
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
    page.goto(serve(lab)[1])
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


def test_an_address_opens_the_same_run_for_a_colleague_who_must_sign_in(lab, page):
    page.goto(link := serve(lab)[1])
    lab.agent("a", lab.script("raise KeyError(7)"), nnodes=1).exits(1)
    expect(page.locator("#phase")).to_have_text("failed")
    shared = page.url
    for job in ("job", "newer"):
        lab.agent("b", lab.script(""), job=job, nnodes=1).exits(0)
    page.fill("#filter", "failed")
    expect(page.locator("#jobs a")).to_have_text([re.compile("^jobfailed")])

    for secret in (link, lab.coordinator("token").exits(0).out, None):
        page.context.clear_cookies()
        colleague = page.context.new_page()
        colleague.goto(shared)
        colleague.fill("#secret", "wrong…")
        colleague.keyboard.press("Enter")
        expect(colleague.locator("#trouble")).to_contain_text("not this coordinator's")
        picture(colleague, "sign-in")
        if secret:
            colleague.fill("#secret", secret)
            colleague.keyboard.press("Enter")
        else:
            colleague.goto(link)
        expect(colleague.locator("#verdict")).to_contain_text("KeyError: 7")
        colleague.click("text=Show the latest run")
        expect(colleague.locator("#phase")).to_have_text("succeeded")
        colleague.close()
        page.goto("about:blank")


def test_a_long_list_a_hidden_tab_and_a_proxy_in_trouble(lab, page):
    link = serve(lab)[1]
    script = lab.script("import cues; cues.wait('end')")
    agents = [lab.agent("a", "--no-python", "true", job=f"sweep{n}", nnodes=1) for n in range(21)]
    assert all(agent.exits(0) for agent in agents)
    lab.agent("a", script, job="long", nnodes=1)
    lab.status("long")
    page.goto(link)
    expect(page.locator("#jobs a")).to_have_count(22)
    page.locator("#jobs a").last.click()
    expect(page.locator("#phase")).to_have_text("succeeded")
    expect(page.locator("#name")).to_be_in_viewport()
    picture(page, "many")
    page.fill("#filter", "RUNN")
    expect(page.locator("#jobs a")).to_have_text([re.compile(r"longrunning, began \d")])
    page.click("#jobs a")
    expect(page).to_have_title("long: running · meshcoord")

    page.route("**/api/jobs*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    expect(page.locator("#trouble")).to_contain_text("answered with HTTP 502")
    page.unroute("**/api/jobs*")
    # Text that is selected is kept up to date like any other.
    page.evaluate("getSelection().selectAllChildren(document.querySelector('main'))")
    lab.ask("restart", "long").exits(0)
    expect(page.locator("#figures")).to_contain_text("Generation1")
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    lab.cue("end")
    expect(page).to_have_title("long: succeeded · meshcoord")


def test_what_happened_while_the_coordinator_was_down_is_told_or_unknown(lab, page):
    coordinator, link = serve(lab)
    script = lab.script("""
        import cues, meshcoord
        session = meshcoord.init(mesh="x=1,y=2", groups=False)
        session.step()
        cues.wait("end")
    """)
    agents = lab.agents("--max-restarts", 1, script)
    status = lab.status(until=lambda s: s["progress"] and s["generations"][0]["initialized"])
    coordinator.signal(signal.SIGKILL), coordinator.exits(-signal.SIGKILL)
    os.kill(status["ranks"][1]["pid"], signal.SIGKILL)
    agents[1].wait_for("The workers have ended")
    noticed = time.monotonic()
    coordinator = serve_again(lab, link)
    outage = time.monotonic() - noticed
    lab.cue("end")
    assert all(agent.exits(0) for agent in agents)
    assert lab.status()["lost"]["seconds"] > outage

    coordinator.signal(signal.SIGKILL), coordinator.exits(-signal.SIGKILL)
    serve_again(lab, link)
    page.goto(link)
    expect(page.locator("#figures")).to_contain_text("x=1,y=2")
    expect(page.locator("#figures")).not_to_contain_text("Steps a second")
    page.fill("#find", "0")
    expect(page.locator("#rank")).to_contain_text("init()unknown")
