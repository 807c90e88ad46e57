"""Draws the chart of docs/performance.md: python scripts/draw_chart.py ROWS.json CHART.svg"""

import json
import math
import pathlib
import sys

from matplotlib import pyplot

BARS = {
    "Lazuli, torch.compile": (("compile",), "#1f3f9e"),
    "Lazuli, device": (("device",), "#6f93e8"),
    "Inductor, the faster of two": (("inductor", "inductor_freezing"), "#e08a2e"),
    "ONNX Runtime or OpenVINO, the faster": (("onnxruntime", "openvino"), "#8c8c8c"),
}

if __name__ == "__main__":
    rows = json.loads(pathlib.Path(sys.argv[1]).read_text())["rows"]
    seconds = {(row["workload"], row["contender"]): row["step_s"] for row in rows}
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 7), layout="constrained")
    for place, (label, (names, colour)) in enumerate(BARS.items()):
        ran = [w for w in workloads if (w, names[0]) in seconds]
        gains = [
            seconds[w, "eager"] / min(seconds.get((w, n), math.inf) for n in names) for w in ran
        ]
        positions = [workloads.index(w) + (place - 1.5) / 5 for w in ran]
        bars = axes.barh(positions, gains, 0.2, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_xlabel("times as fast as eager")
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
