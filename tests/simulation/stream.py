"""A simulated gRPC stream. Messages are delayed, stay in order, and are lost if it breaks."""

from meshcoord_agent.core.events import OrderReceived

LATENCY = 0.005


class Stream:
    def __init__(self, cluster, host):
        self.host = host
        self.is_open = True
        self.is_welcomed = False
        self.in_flight = 0
        self._cluster = cluster
        self._last_arrival = {"up": 0.0, "down": 0.0}

    def up(self, message):
        self._send("up", self._cluster.coordinator.receive, self, message)

    def down(self, order):
        self._send("down", self.host.handle, OrderReceived(order))

    def end(self, error):
        """The coordinator ends it, after all that it has sent."""
        self._send("down", self.host.on_stream_error, error)

    def _send(self, direction, deliver, *arguments):
        clock = self._cluster.clock
        arrival = max(self._last_arrival[direction], clock.now + clock.duration(LATENCY))
        self._last_arrival[direction] = arrival
        self.in_flight += 1
        clock.at(arrival, self._arrive, deliver, arguments)

    def _arrive(self, deliver, arguments):
        self.in_flight -= 1
        if self.is_open:
            deliver(*arguments)
