"""Draw `goodput`'s first schedule, with steps that wait: python -m benchmarks.chart FILE.svg"""

import json
import sys

from matplotlib import pyplot

from benchmarks.figures import RESULTS

STYLES = {
    "meshrun, snapshots": {"color": "#1a73e8", "linewidth": 2.4},
    "meshrun, torchrun's script": {"color": "#7baaf7"},
    "torchrun": {"color": "#d93025"},
    "ft_launcher": {"color": "#188038"},
    "meshrun, snapshots, DDP": {"color": "#1a73e8", "linewidth": 2.4},
    "torchft, DDP": {"color": "#9334e6"},
    "DLRover, DDP": {"color": "#e8a000"},
}

if __name__ == "__main__":
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "meshcoord"})
    files = {name: RESULTS / "goodput-steps" / f"waits: {name}.json" for name in STYLES}
    curves = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    figure, both = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained", sharey=True)
    panels = dict(zip(("FSDP2", "DDP"), both, strict=True))
    for work, axes in panels.items():
        shown = [name for name in curves if name.endswith("DDP") == (work == "DDP")]
        last = max((step for name in shown for _, step in curves[name]), default=0)
        axes.plot([0, last], [0, last], ":", color="#80868b", label="no faults, no saving")
        for name in shown:
            times, steps = zip(*curves[name], strict=True)
            axes.step(times, steps, where="post", label=name.removesuffix(", DDP"), **STYLES[name])
        axes.set_title(f"{work}: a crash, a lost host, then a hang", fontsize=10)
        axes.set_xlabel("Seconds")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=9, loc="lower right")
    both[0].set_ylabel("Seconds of training kept")
    figure.savefig(sys.argv[1], metadata={"Date": None})
