"""Draws docs/speed.svg from what `scripts/bench inference engines --json F` saved. Usage: chart.py F OUT.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

NAMES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenet_v2": "MobileNetV2",
    "unet": "U-Net",
    "rrdb": "RRDB",
}
COLOURS = {"float32": "#1f5fa8", "float16": "#e08a1e"}
PANELS = {
    "inference": ("× graph", "Beside PyTorch's CUDA graphs\ndata on the device"),
    "engines": ("× best peer", "Beside the better of ncnn and WebGPU\nhost array in and out"),
}


def label(row):
    return NAMES[row["network"]] + (f", batch {row['batch']}" if row.get("batch", 1) > 1 else "")


def main(source, target):
    results = json.loads(Path(source).read_text())
    plt.rcParams |= {"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "pumice"}
    figure, panels = plt.subplots(1, len(PANELS), figsize=(10, 4.2), sharey=True, layout="constrained")
    labels = list(dict.fromkeys(label(row) for section in PANELS for row in results[section]))
    for axes, (section, (column, title)) in zip(panels, PANELS.items(), strict=True):
        for shift, (dtype, colour) in zip((-0.19, 0.19), COLOURS.items(), strict=True):
            rows = [row for row in results[section] if row["dtype"] == dtype]
            places = [labels.index(label(row)) + shift for row in rows]
            bars = axes.barh(places, [row[column] for row in rows], 0.36, color=colour, label=dtype)
            axes.bar_label(bars, fmt="%.3g×", padding=3, fontsize=9)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(title=title, xlabel="the peer's time over Pumice's; under 1 is a loss")
        axes.margins(x=0.14)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].invert_yaxis()
    panels[-1].legend(loc="lower right", frameon=False)
    figure.suptitle(results["device"].split(",")[0])
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
