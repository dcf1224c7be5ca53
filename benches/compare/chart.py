"""Draws the comparison's JSON lines. Usage: chart.py RESULTS.jsonl CHART.svg"""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# kvferry is drawn thick and on top, so that it stands out where the curves meet at the link's speed.
PEER = {"linewidth": 1, "markersize": 3}
LIBRARIES: dict[str, dict[str, Any]] = {
    "gbps": {"label": "kvferry", "color": "#0b62a4", "marker": "o", "linewidth": 2.2, "markersize": 4, "zorder": 3},
    "sglang_gbps": {"label": "SGLang HiCache", "color": "#009e73", "marker": "D", **PEER},
    "batch_gbps": {"label": "driver batch call", "color": "#c2185b", "marker": "v", **PEER},
    "kvbm_gbps": {"label": "kvbm-kernels", "color": "#d9730d", "marker": "s", **PEER},
    "pytorch_gbps": {"label": "PyTorch", "color": "#8a3ffc", "marker": "^", **PEER},
    "limit_gbps": {"label": "plain copy", "color": "#777777", "linestyle": "--", "linewidth": 1},
}


def draw(lines: list[dict[str, Any]], path: Path) -> None:
    """One panel for each route and shape of the sweep."""
    swept = [line for line in lines if line.get("case", "").startswith("sweep_") and "route" in line]
    if not swept:
        raise SystemExit("there is no line of the sweep to draw")
    routes = list(dict.fromkeys(line["route"] for line in swept))
    titles = list(dict.fromkeys(line["shape"] for line in swept))
    figure = Figure(figsize=(max(7, 3 * len(titles)), 0.9 + 2.3 * len(routes)), layout="constrained")
    panels = figure.subplots(len(routes), len(titles), sharex=True, sharey="row", squeeze=False)
    for route, row in zip(routes, panels, strict=True):
        for title, panel in zip(titles, row, strict=True):
            points = [line for line in swept if (line["route"], line["shape"]) == (route, title)]
            blocks = [point["blocks"] for point in points]
            for key, style in LIBRARIES.items():
                if points and key in points[0]:
                    panel.plot(blocks, [point[key] for point in points], **style)
            panel.set_xscale("log")
            panel.set_xticks(blocks, map(str, blocks))
            panel.minorticks_off()
            panel.grid(alpha=0.25)
            panel.spines[["top", "right"]].set_visible(False)
        row[0].set_ylim(bottom=0)
        row[0].set_ylabel(f"{route}, GB/s")
    for title, top, bottom in zip(titles, panels[0], panels[-1], strict=True):
        top.set_title(title, fontsize=10)
        bottom.set_xlabel("blocks in the transfer")
    figure.suptitle(f"Moving KV blocks on {swept[0]['device']}")
    # Only the routes that cross the link have every peer.
    curves = {curve.get_label(): curve for panel in panels.flat for curve in panel.lines}
    figure.legend(
        handles=list(curves.values()), loc="outside lower center", ncols=3 if len(titles) < 3 else 6, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvferry"}):
        figure.savefig(path, dpi=110, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw([json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()], Path(sys.argv[2]))
