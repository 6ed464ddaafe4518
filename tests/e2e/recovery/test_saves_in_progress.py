"""A save that no Python handler of SIGTERM announces is seen, and gets its time too."""

import signal
import textwrap

import pytest

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]

# Rank 1 fails once rank 0 has given the cue.
PEER_FAILS = """
import asyncio, logging, os, signal, subprocess, sys, threading, time, cues
if os.environ["RANK"] == "1":
    cues.wait("begun"), sys.exit(7)

def write(name, pieces):
    with open(name, "wb", buffering=0) as file:
        for _ in range(pieces):
            file.write(bytes(10_000)), cues.give("begun"), time.sleep(0.1)
"""
SAVES = {
    "one file": "write('checkpoint', 25), print('saved')",
    "many files": """
        for number in range(25):
            with open(f"shard-{number}", "wb") as file:
                file.write(bytes(2**18))
            number == 12 and cues.give("begun"), time.sleep(0.15)
        print("saved")
    """,
    "many files, between steps": """
        def save():
            for number in range(16):
                with open(f"shard-{number}", "wb") as file:
                    file.write(bytes(2**18))
                number == 8 and cues.give("begun"), time.sleep(0.3)
            print("saved")
        threading.Thread(target=save).start()
        from meshcoord_hooks import steps
        while True:
            steps.count(0), time.sleep(0.01)
    """,
    "two files, right after a step": """
        from meshcoord_hooks import steps
        for _ in range(150):
            steps.count(0), os.write(2, b"."), time.sleep(0.01)
        with open("model", "wb") as file:
            file.write(bytes(2**17))
        cues.give("begun"), time.sleep(1.2), print("saved")
    """,
    "indented JSON": """
        with open("state", "w") as file:
            file.write("{\\n")
            for _ in range(25):
                file.write('  "a": 1,\\n' * 999), file.flush(), cues.give("begun"), time.sleep(0.1)
        print("saved")
    """,
    "small files": """
        for number in range(40):
            with open(f"shard-{number}", "wb") as file:
                file.write(bytes(40_000))
            number == 15 and cues.give("begun"), time.sleep(0.12)
        print("saved")
    """,
    "a handler that only exits": """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        write("checkpoint.db", 25), print("saved")
    """,
    "a thread": "threading.Thread(target=lambda: (write('a', 25), print('saved'))).start()",
    "a child": """
        if not os.fork():
            write("checkpoint", 25), print("saved"), os._exit(0)
    """,
    "a child's many files": """
        if not os.fork():
            for number in range(8):
                with open(f"shard-{number}", "wb") as file:
                    file.write(bytes(2**19))
                cues.give("begun"), time.sleep(0.4)
            print("saved"), os._exit(0)
    """,
    "beside a child's log": """
        if not os.fork():
            with open("child.log", "a") as log:
                while True:
                    log.write("step\\n" * 4000), log.flush(), time.sleep(0.05)
        for number in range(10):
            with open(f"shard-{number}", "wb") as file:
                file.write(bytes(2**17))
            number == 4 and cues.give("begun"), time.sleep(0.4)
        print("saved")
    """,
    "a child's, beside its parent's log": """
        log = open("parent.log", "a")
        if not os.fork():
            for number in range(10):
                with open(f"shard-{number}", "wb") as file:
                    file.write(bytes(2**17))
                number == 2 and cues.give("begun"), time.sleep(0.4)
            print("saved"), os._exit(0)
        while True:
            log.write("step\\n" * 4000), log.flush(), time.sleep(0.05)
    """,
    "after a handler": """
        signal.signal(signal.SIGTERM, lambda *_: cues.give("signalled"))
        cues.give("begun"), cues.wait("signalled"), write("checkpoint", 25), print("saved")
    """,
    "asyncio": """
        async def main():
            stop = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            cues.give("begun")
            await stop.wait(), await asyncio.sleep(2)
            print("saved")
        asyncio.run(main()), sys.exit()
    """,
}


def launch(lab, body, *flags):
    script = lab.script(f"{PEER_FAILS}{textwrap.dedent(body)}\ncues.wait('never')")
    return lab.meshrun("--nproc-per-node", 2, *flags, script)


@pytest.mark.parametrize("save", SAVES)
def test_a_save_is_finished_when_a_peer_fails(lab, save):
    agent = launch(lab, SAVES[save]).exits(7)
    assert (agent.out.splitlines(), "cut short" in agent.err) == (["saved"], False)


def test_a_rank_that_only_logs_is_not_waited_for(lab):
    body = """
        logging.basicConfig(filename="log", level="INFO")
        text, events = open("metrics.csv", "w"), open("events", "ab")
        import gzip, sqlite3
        bar, packed, table = open("bar", "w"), gzip.open("a.jsonl.gz", "w"), sqlite3.connect("a.db")
        table.execute("create table steps (loss)")
        while True:
            bar.write("50%\\r"), bar.flush(), packed.write(os.urandom(9)), packed.flush()
            open("status", "w").write("ok")
            logging.info("step"), text.write("1,2\\n" * 300), events.write(bytes(99))
            text.flush(), events.flush(), print("step"), time.sleep(0.001)
            text.tell() > 2**21 and cues.give("begun")
    """
    assert "waiting up to" not in launch(lab, body, "--shutdown-timeout", 600).exits(7).err


def test_nor_is_one_that_opens_its_log_for_each_record(lab):
    body = """
        for number in range(10**6):
            with open("metrics.jsonl", "a") as file:
                file.write("1" * 1000 + "\\n")
            number == 500 and cues.give("begun"), time.sleep(0.005)
    """
    assert "waiting up to" not in launch(lab, body, "--shutdown-timeout", 600).exits(7).err


def test_a_save_that_never_ends_leaves_a_handler_its_turn(lab):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit()))
        write("endless", 999)
    """
    agent = launch(lab, body, "--shutdown-timeout", 8).exits(7)
    assert (agent.out, "cut short      rank 0" in agent.err) == ("saved\n", True)


def test_the_verdict_names_a_save_that_was_cut_short(lab):
    lab.serve()
    flags = ("--coordinator", lab.address, "--job", "job", "--shutdown-timeout", 2)
    assert "cut short      rank 0, in a save" in launch(lab, "write('a', 999)", *flags).exits(7).err
    assert (lab.why()["cause"]["rank"], lab.why()["cut_short"]) == (1, [0])


@pytest.mark.parametrize(
    "script",
    [
        "",
        "signal.signal(signal.SIGTERM, lambda *_: None)",
        "import meshcoord; meshcoord.init().step()",
    ],
    ids=["plain", "outlives the signal", "steps"],
)
@pytest.mark.frameworks(True)
def test_a_shells_trap_is_finished_when_a_peer_fails(lab, script):
    lab.script(f"import signal\n{script}{PEER_FAILS}cues.give('begun'), cues.wait('never')")
    lab.write("save.py", "import time; time.sleep(2); print('saved')")
    wrapper = "trap 'python save.py; exit' TERM; python train.py; exit $?"
    agent = lab.meshrun("--nproc-per-node", 2, "--no-python", "bash", "-c", wrapper).exits(7)
    assert agent.out.splitlines()[-1] == "saved"


@pytest.mark.frameworks(True)
@pytest.mark.torch
@pytest.mark.parametrize(
    ("method", "flags"), [("spawn", []), ("forkserver", []), ("forkserver", ["--no-warm"])]
)
def test_a_loader_survives_a_schedulers_sigterm_however_it_was_started(lab, method, flags):
    script = lab.script(f"""
        import multiprocessing, signal, time, cues, torch
        if __name__ == "__main__":
            multiprocessing.set_start_method({method!r})
            # It starts the fork server, whose other children must still obey.
            (other := multiprocessing.Process(target=time.sleep, args=[600])).start()
            stop = []
            signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
            batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
            next(batches), other.terminate(), other.join(), cues.tell(code=other.exitcode)
            while not stop:
                next(batches), time.sleep(0.01)
            for _ in range(20):
                next(batches), time.sleep(0.02)
            print("saved")
    """)
    agent = lab.meshrun("--shutdown-timeout", 600, *flags, script)
    assert agent.wait_for_facts(1)[0]["code"] == -signal.SIGTERM
    agent.signal_all(signal.SIGTERM)
    assert ("saved" in agent.exits(143).out, "Traceback" in agent.err) == (True, False)
