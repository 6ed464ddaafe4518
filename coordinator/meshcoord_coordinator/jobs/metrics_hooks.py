"""What a coordinator tells its metrics. This one drops it all, for a coordinator that has none."""

from meshcoord_protocol.job import Phase


class MetricsHooks:
    def time_passed(self, phase: Phase, seconds: float) -> None:
        """One job has spent this long in that phase."""

    def restarted(self, cause: str) -> None:
        """A generation has given way to the next."""

    def came_up(self, stage: str, seconds: float, is_restart: bool) -> None:
        """All of a generation's workers have started, or come through init()."""

    def ended(self, phase: Phase) -> None:
        """A job has ended so."""

    def committed(self, seconds: float) -> None:
        """The store has taken a batch of writes."""
