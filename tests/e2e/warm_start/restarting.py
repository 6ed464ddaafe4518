"""A script that fails once its standbys are ready, with a library that no template could share."""

import textwrap

# What no template could share. It notes whether it was imported ahead of the script.
LIBRARY = """
import os, time
AHEAD = b"standby" in open("/proc/self/cmdline", "rb").read()
COLOUR = os.environ.get("FAVOURITE_COLOUR")
"""
START = """
import os, sys, cues
print("top of generation")
"""
GENERATION = 'generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])\n'
END = """
cues.tell(generation=generation, ahead=library.AHEAD, found={found})
cues.wait(f"end-{{generation}}")
raise SystemExit(generation < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]))
"""


def write(lab, body="import library", found="None", library=""):
    lab.library("library", LIBRARY + textwrap.dedent(library))
    early = GENERATION if "generation" in body else ""
    return lab.script(
        START + early + textwrap.dedent(body) + "\n" + GENERATION + END.format(found=found)
    )


def restarted(lab, script, *flags, workers=1, restarts=1, meanwhile=lambda agent: None, **settings):
    """Run it through its restarts, each once the standbys are ready, and return the agent."""
    flags = ("--nproc-per-node", workers, "--max-restarts", restarts, *flags)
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
