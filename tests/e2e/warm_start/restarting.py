"""A script that fails once its standbys are ready, with a library that no template could share."""

import textwrap

from tests.support.harness import BIN

# What no template could share. It notes whether it was imported ahead of the script.
LIBRARY = """
import os, threading, time
AHEAD = b"standby" in open("/proc/self/cmdline", "rb").read()
COLOUR = os.environ.get("FAVOURITE_COLOUR")
THREAD = threading.Thread(target=time.sleep, args=[600], daemon=True)
THREAD.start()
"""
START = """
import os, sys, cues
generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
print("top of generation", generation)
"""
END = """
cues.tell(generation=generation, ahead=library.AHEAD, found={found})
cues.wait(f"end-{{generation}}")
raise SystemExit(generation < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]))
"""


def write(lab, body="import library", found="None", library=""):
    lab.library("library", LIBRARY + textwrap.dedent(library))
    return lab.script(START + textwrap.dedent(body) + END.format(found=found))


def restarted(lab, script, *flags, workers=1, restarts=1, meanwhile=lambda agent: None, **settings):
    """Run it through its restarts, each once the standbys are ready, and return the agent."""
    flags = ("--nproc-per-node", workers, "--max-restarts", restarts, *flags)
    if lab.bin != BIN and "--no-warm" not in flags:
        flags = ("--preload", "numpy", *flags)  # There is no framework for a template to import.
    agent = lab.meshrun(*flags, script, **settings)
    for generation in range(restarts + 1):
        agent.wait_for_facts(workers * (generation + 1))
        if generation < restarts:
            if "--no-warm" not in flags:
                agent.wait_for_standbys(workers)
            meanwhile(agent)
        lab.cue(f"end-{generation}")
    agent.exits(0)
    for cue in lab.folder.glob("end-*"):
        cue.unlink()
    assert agent.out.count("top of generation") == workers * (restarts + 1), agent
    return agent


def last(agent):
    facts = agent.facts[-1]
    return facts["ahead"], facts["found"]
