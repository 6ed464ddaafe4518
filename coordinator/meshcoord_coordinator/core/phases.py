"""The changes of phase that a job can make. `Transition.enter` is the one place that makes them."""

from meshcoord_protocol.job import Phase

_ENDS = {Phase.SUCCEEDED, Phase.FAILED, Phase.STOPPED}

NEXT_PHASES: dict[Phase, set[Phase]] = {
    # There is no plan yet. Only a check with no script can succeed from here.
    Phase.WAITING: {Phase.STARTING, *_ENDS},
    # There is a plan, and some host has yet to start its workers.
    Phase.STARTING: {Phase.RUNNING, Phase.RESTARTING, *_ENDS},
    # A job that is halting for good stays in this phase or the one above until it has halted.
    Phase.RUNNING: {Phase.RESTARTING, *_ENDS},
    # The generation is halting, and another is expected. Its workers may still finish instead.
    Phase.RESTARTING: {Phase.WAITING, *_ENDS},
    Phase.SUCCEEDED: set(),
    Phase.FAILED: set(),
    Phase.STOPPED: set(),
}
