"""A simulation as text: a line for each message, each entry in the job's log, and each signal."""

from dataclasses import MISSING, fields

from meshcoord_agent.core import effects
from meshcoord_protocol import agent as wire
from meshcoord_protocol.job import Outcome, Progress
from meshcoord_protocol.text import named_ranks


class NoTranscript:
    def _ignore(self, *_):
        pass

    note = sent_up = sent_down = logged = did = _ignore

    def __str__(self):
        return "(not recorded)"


class Transcript:
    def __init__(self, clock):
        self.lines = []
        self._clock = clock

    def note(self, text):
        self.lines += ["", f"# {text}"]

    def sent_up(self, host, message):
        if not isinstance(message, Progress):
            self._add(f"{host.name} -> coordinator", _describe(message))

    def sent_down(self, host, order):
        self._add(f"{host.name} <- coordinator", _describe(order))

    def logged(self, events):
        for event in events:
            self._add("     coordinator", f"({event.kind}: {event.message.splitlines()[0]})")

    def did(self, host, effect):
        match effect:
            case effects.SignalWorker(_, pid, signum):
                self._add(host.name, f"(sends {signum.name} to pid {pid})")
            case effects.HoldSteps():
                self._add(host.name, "(holds its workers in their next step)")
            case effects.ReleaseSteps(stop_at):
                self._add(host.name, f"(lets them go on, to stop in step {stop_at})")
            case effects.Exit(ending):
                self._add(host.name, f"(exits with {ending.exit_code})")

    def _add(self, who, what):
        self.lines.append(f"{self._clock.now:6.2f}  {who:<17} {what}")

    def __str__(self):
        return "\n".join(self.lines).strip("\n") + "\n"


def _describe(message):
    match message:
        case wire.Join(run_id=run_id):
            return "Join again" if run_id else "Join"
        case wire.Welcome(term=term):
            return f"Welcome term={term}"
        case wire.Wait(reason):
            return f"Wait {reason!r}"
        case wire.Prepare(generation):
            return f"Prepare generation={generation}"
        case wire.Start(given):
            where = f"{given.rendezvous.host}:{given.rendezvous.port}"
            return f"Start generation={given.generation} {named_ranks(given.ranks)} meet at {where}"
        case wire.Halt(generation, urgency, stop_at):
            step = "" if stop_at is None else f" stop_at={stop_at}"
            return f"Halt generation={generation} {urgency.name}{step}"
        case wire.HostStatus():
            return " ".join(["HostStatus", *_status_words(message)])
        case Outcome(phase):
            return f"Outcome {phase}"
    given = (f for f in fields(message) if f.default is MISSING or getattr(message, f.name))
    return " ".join(
        [type(message).__name__, *(f"{f.name}={getattr(message, f.name)}" for f in given)]
    )


def _status_words(status):
    yield f"generation={status.generation} {status.stage.name}"
    if status.rendezvous:
        yield f"port={status.rendezvous.port}"
    if status.stage is wire.Stage.RUNNING:
        initialized = [worker for worker in status.workers if worker.report]
        yield f"initialized={len(initialized)}/{len(status.workers)}"
    if status.failure:
        yield f"failure={status.failure.kind}"
    if status.held_at is not None:
        yield f"held_at={status.held_at}"
    yield from (flag for flag in ("leaving", "overdue") if getattr(status, flag))
