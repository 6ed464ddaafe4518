"""Every figure is the median of several runs, in which the peers take turns."""

import argparse
import json
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

RESULTS = Path(__file__).parent.parent / "build" / "bench"


def measure(name, title, trials):
    """`trials` has a function for each contender, which returns one run's figures by name."""
    parser = argparse.ArgumentParser(description=title)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", action="append", choices=list(trials), help="one contender")
    given = parser.parse_args()

    figures = defaultdict(lambda: defaultdict(list))
    for run in range(1, given.runs + 1):
        for contender in given.only or trials:
            for figure, value in trials[contender]().items():
                figures[figure][contender].append(value)
                print(f"run {run}, {contender}, {figure}: {value:.3f}", file=sys.stderr)

    print(f"\n{title}\nMedian (lowest to highest) of {given.runs} runs on {os.cpu_count()} cores")
    for figure, contenders in figures.items():
        print(f"  {figure}")
        least = min(map(statistics.median, contenders.values()))
        for contender, values in contenders.items():
            median = statistics.median(values)
            ratio = f", {median / least:.2f}x the least" if 0 < least < median else ""
            print(
                f"    {contender:39} {median:.4g} ({min(values):.4g} to {max(values):.4g}){ratio}"
            )
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(figures))
