"""The real agent's core, on a simulated machine. It stands in for the shell in `agent.py`."""

from collections import deque
from dataclasses import replace
from math import inf

from meshcoord_agent.core import effects, events
from meshcoord_agent.core.machine import AgentCore
from meshcoord_agent.core.settings import Settings
from meshcoord_protocol.agent import Halt, Join, Welcome
from meshcoord_protocol.errors import Unavailable
from tests.simulation.clock import Timer
from tests.simulation.stream import Stream

SHUTDOWN_TIMEOUT, RETRY_SECONDS = 4.0, 0.5


class SimulatedHost:
    def __init__(self, cluster, offer):
        self.name, self.offer = offer.id, offer
        settings = Settings("job", cluster.spec, offer.accelerators, SHUTDOWN_TIMEOUT)
        self.core = AgentCore(settings, cluster.clock.now)
        self.is_alive = True
        # How the agent ended, unless it was killed.
        self.ending = None
        self.said = []
        self.stream = self.processes = None
        # The generation for which it holds a rendezvous socket, and that socket's port.
        self.rendezvous = None
        self.gpu_fault = next((each.fault for each in offer.accelerators if each.fault), "")
        # A process that is in a driver can take long to die.
        self.seconds_to_kill = 0.01
        self._cluster, self._clock = cluster, cluster.clock
        self._join = Join("job", cluster.spec, offer, id_is_explicit=True)
        self._events = deque()
        self._timer = Timer(cluster.clock, lambda: self.handle(events.Tick()))
        self._obstacle, self._obstacle_ends = None, 0.0
        self.snapshots = cluster.new_snapshots(self)
        self._connect()

    @property
    def workers(self):
        return self.processes.alive if self.processes else []

    # What can happen to it.

    def kill(self, closes_stream=True):
        """With `closes_stream` false, the machine just falls silent."""
        self.is_alive = False
        self._drop_stream(closes_stream)
        self._cluster.rules.on_host_died(self)
        if self.processes and not self.processes.is_closed:
            self.processes.kill_all()

    def cut_off(self, seconds, error=None):
        """Break its stream, and answer its next attempts with this error, as a proxy might."""
        self._cluster.rules.on_cut_off(self, seconds)
        self._obstacle = error or Unavailable("can't reach a coordinator.")
        self._obstacle_ends = max(self._obstacle_ends, self._clock.now + seconds)
        if self.stream:
            self._drop_stream(is_closed=bool(error), is_proxied=bool(error))
            self.on_stream_error(self._obstacle)

    def recycle_stream(self):
        """A proxy closes it, and the next try works at once."""
        self._drop_stream(is_closed=True, is_proxied=True)
        self.handle(events.StreamFailed(Unavailable("the stream was closed.")))
        self._clock.after(0.02, self._connect)

    def on_stream_error(self, error):
        self._drop_stream(is_closed=True)
        self.handle(events.StreamFailed(error))
        self._clock.after(RETRY_SECONDS, self._connect)

    # The shell.

    def send(self, update):
        if self.stream and self.stream.is_welcomed:
            self.stream.up(update)

    def handle(self, event):
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events and self.is_alive:
            event = self._events[0]
            self._cluster.rules.before_event(self, event)
            if isinstance(event, events.OrderReceived):
                self._cluster.transcript.sent_down(self, event.order)
                if isinstance(event.order, Welcome):
                    self._join = replace(self._join, run_id=event.order.run_id)
                    self.stream.is_welcomed = True
                    self.snapshots.on_welcome()
                if isinstance(event.order, Halt):
                    self.snapshots.on_halt()
                if self.snapshots.disk:
                    self.snapshots.disk.on_order(event.order)
            counters = self.processes.counters() if self.processes else ()
            if isinstance(event, events.GenerationClosed):
                self.snapshots.on_generation_closed(counters)
            for effect in self.core.advance(event, self._clock.now, counters):
                self._cluster.transcript.did(self, effect)
                self._perform(effect)
            self._events.popleft()
        self._events.clear()
        deadline = self.core.deadline if self.is_alive else inf
        assert deadline > self._clock.now, f"{self.name} would tick for ever"
        self._timer.set(deadline)

    def _perform(self, effect):
        match effect:
            case effects.Send(update):
                self.send(update)
            case effects.ForSnapshots(order):
                self.snapshots.on_order(order)
            case effects.HandOver(to_peer):
                self.snapshots.hand_over(lambda: self.handle(events.HandedOver()), to_peer)
            case effects.FinishOnDisk():
                self.snapshots.disk.finish(lambda: self.handle(events.FinishedOnDisk()))
            case effects.Say(message) | effects.ShowProgress(message):
                self.said.append(message)
            case effects.CheckHealth():
                self._clock.after(0.05, self._report_health)
            case effects.OpenRendezvous(order):
                assert not self.rendezvous, f"{self.name} leaks a rendezvous socket"
                self.rendezvous = order.generation, next(self._cluster.ports)
                self.handle(events.RendezvousOpened(order, self.rendezvous[1], hosted=True))
            case effects.CloseRendezvous():
                assert self.rendezvous
                self.rendezvous = None
            case effects.OpenGeneration(_, assignment):
                self._cluster.rules.on_generation_opened(self, assignment)
                self.rendezvous = None
                self.snapshots.on_generation_opened(assignment)
                self.processes = self._cluster.new_processes(self, assignment)
            case effects.Exit(ending):
                assert not self.workers or self.processes.is_being_killed
                self.is_alive, self.ending = False, ending
                self._clock.after(0.2, self._drop_stream, True)
            case effects.PrepareAsSpare():
                pass
            case _:
                self.processes.perform(effect)

    def _connect(self):
        if not self.is_alive:
            return
        if self._clock.now < self._obstacle_ends:
            self.on_stream_error(self._obstacle)
        elif not self._cluster.coordinator.is_up:
            self.on_stream_error(Unavailable("can't reach a coordinator."))
        else:
            self.stream = Stream(self._cluster, self)
            self.stream.up(replace(self._join, known=self.core.memory.known))

    def _drop_stream(self, is_closed, is_proxied=False):
        if stream := self.stream:
            self.stream, stream.is_open = None, False
            # A silence is noticed when a ping goes unanswered.
            silent_for = None if is_closed else 1.0
            noticed_at = self._clock.now + (silent_for or 0.001)
            on_end = self._cluster.coordinator.on_stream_end
            self._clock.at(noticed_at, on_end, stream, silent_for, is_proxied)

    def _report_health(self):
        faulty = [replace(each, fault=self.gpu_fault) for each in self.offer.accelerators[:1]]
        self.handle(events.HealthChecked(tuple(faulty) if self.gpu_fault else ()))
