"""The options of one group, once all are settled."""

from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Recipe:
    """How one group is made, with nothing left to defaults."""

    eager: bool
    split: bool
    backend: str
    timeout: timedelta
    # The split was asked for, and isn't just the default.
    must_split: bool

    def __str__(self) -> str:
        if self.split:
            return f"split {self.backend}"
        return f"{'eager' if self.eager else 'lazy'} {self.backend}"
