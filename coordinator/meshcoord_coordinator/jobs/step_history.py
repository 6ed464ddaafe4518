"""Rank 0's steps over a run's time, in a bounded number of points."""

from __future__ import annotations

from typing import NamedTuple

_MOST_POINTS = 512


class Point(NamedTuple):
    generation: int
    time: float
    step: int


class StepHistory:
    """It isn't stored: each generation's `Chapter` has its first and last step."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._spacing = 0.5

    def add(self, point: Point) -> None:
        if self.points and point.time < self.points[-1].time + self._spacing:
            return
        self.points.append(point)
        if len(self.points) > _MOST_POINTS:
            del self.points[1::2]
            self._spacing = (point.time - self.points[0].time) / len(self.points)

    def forget(self, generation: int) -> None:
        self.points = [point for point in self.points if point.generation != generation]
