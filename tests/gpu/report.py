"""The report of a run. It is written again after each case, in case the machine is taken away."""

import importlib.metadata
import platform
import time
from pathlib import Path

PACKAGES = ("torch", "jax", "nvidia-nccl-cu13", "nvidia-nccl-cu12", "grpcio", "protobuf")


class Report:
    def __init__(self, path, device):
        self._path, self._device = Path(path), device
        self._began = time.monotonic()
        self._rows, self._failures = [], []

    def pytest_runtest_logreport(self, report):
        if report.when != "call" and report.passed:
            return
        case = report.nodeid.partition("::test_")[2].replace("_", " ")
        notes = [f"{name}: {value}" for name, value in report.user_properties]
        notes += [report.longrepr[2]] if report.skipped else []
        cells = (case, report.outcome, f"{report.duration:.1f}", "; ".join(notes))
        self._rows.append(
            " | ".join(["", *(cell.replace("|", "\\|") for cell in cells), ""]).strip()
        )
        if report.failed:
            self._failures += ["", f"## {case}", "", "````", report.longreprtext, "````"]
        self._write("It has not finished.")

    def pytest_sessionfinish(self, exitstatus):
        outcome = "failed" if exitstatus else "passed"
        self._write(f"It {outcome}, in {time.monotonic() - self._began:.0f} s.")

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"The report is in {self._path}")

    def _write(self, outcome):
        versions = [f"Python {platform.python_version()}"]
        for name in PACKAGES:
            versions += [
                f"{name} {each.version}" for each in importlib.metadata.distributions(name=name)
            ][:1]
        lines = [f"# The GPU suite, on {self._device}", "", f"{', '.join(versions)}. {outcome}", ""]
        lines += ["| Case | Result | Seconds | Seen |", "|---|---|---|---|", *self._rows]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text("\n".join([*lines, *self._failures, ""]))
