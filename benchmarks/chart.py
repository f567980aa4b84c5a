"""Draws the comparison's bar chart."""

from pathlib import Path


def draw(rates: dict[str, dict[str, float]], path: Path) -> None:
    """`rates` holds rows per second, by workload and loader."""
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rowfeed", "font.size": 9})
    figure, panels = pyplot.subplots(1, len(rates), figsize=(10, 2.7), sharey=True, squeeze=False, layout="tight")
    for panel, (name, by_loader) in zip(panels[0], rates.items(), strict=True):
        thousands = [rate / 1000 for rate in by_loader.values()]
        colours = ["#1f6feb" if loader == "rowfeed" else "#9aa4af" for loader in by_loader]
        panel.bar_label(panel.barh(list(by_loader), thousands, color=colours), fmt="{:,.0f}", padding=3)
        panel.set(title=name, xticks=[], xlim=(0, 1.25 * max(thousands)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0, 0].invert_yaxis()
    figure.suptitle("Shuffled rows per second, in thousands")
    figure.savefig(path, metadata={"Date": None})
