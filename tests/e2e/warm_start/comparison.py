"""Runs a script warm and under plain `python -u`, with a small library in torch's place."""

import os
import re

LIBRARY = """
    import multiprocessing, os
    IMPORTED_IN = os.getpid()
    COLOUR = os.environ.get("FAVOURITE_COLOUR")
    os.environ["SET_BY_LIBRARY"] = "yes"

    def leave_trace():
        open("warm" if IMPORTED_IN != os.getpid() else "cold", "w").close()
"""
# Leaves a trace of whether the library came from the template.
PROOF = "import os, library; library.leave_trace()\n"
WARM = ("--preload", "library")
TORCH_IS_WARM = "import sys; assert 'RANK' not in os.environ or 'meshcoord_agent' in sys.modules"


def scripts_own(stderr):
    stderr = re.sub(r"(?m)^meshrun: generation . failed.*\n(  .*\n)*", "", stderr)
    return re.sub(r"(?m)^(meshrun: |error: job|.*\[c10d\] The hostname).*\n", "", stderr)


def compare(lab, *command, flags=WARM, **settings):
    """Run it both ways, check that nothing differs, and return the agent."""
    plain = lab.python(*command, **settings)
    code = plain.popen.wait()
    (lab.folder / "cold").unlink(missing_ok=True)
    agent = lab.meshrun(*flags, *command, **settings).exits(128 - code if code < 0 else code)
    assert (agent.raw, scripts_own(agent.err)) == (plain.raw, plain.err)
    return agent


def was_warm(lab):
    [trace] = {"warm", "cold"} & set(os.listdir(lab.folder))
    return trace == "warm"
