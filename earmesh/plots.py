"""Floor plans, drawn with matplotlib."""

from array import array
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from earmesh_center.adviser import Advice
from earmesh_protocol.messages import Location
from earmesh_protocol.site import Area, Box, Site


def draw_plan(axes: Axes, site: Site) -> None:
    """Walls, the area, what it excludes, and microphones: each node's first red, second orange."""
    if site.room:
        axes.add_patch(Rectangle((0, 0), *site.room.size[:2], fill=False, linewidth=2))
    boxes: list[Area | Box] = [site.area, *site.area.exclude]
    for box in boxes:
        corner, size = (box.x[0], box.y[0]), np.diff([box.x, box.y]).ravel()
        hatch = None if box is site.area else "//"
        axes.add_patch(Rectangle(corner, *size, fill=False, ls="--", color="grey", hatch=hatch))
    for node in site.nodes:
        mics_m = node.mics_m[:, :2]
        colours = ["red", "orange", *["black"] * len(mics_m)][: len(mics_m)]
        axes.scatter(mics_m[:, 0], mics_m[:, 1], s=10, c=colours)
        axes.annotate(
            node.name,
            (mics_m[:, 0].mean(), mics_m[:, 1].max()),
            xytext=(0, 7),
            textcoords="offset points",
            ha="center",
            parse_math=False,
            bbox={"boxstyle": "round,pad=0.15", "color": "white", "alpha": 0.7},
        )
    axes.set(xlabel="x (m)", ylabel="y (m)", aspect="equal")
    axes.use_sticky_edges = False
    axes.margins(0.06)


def save_advice(site: Site, advice: Advice, path: Path) -> None:
    """The plan over the expected error, with clocks locked and not."""
    figure = Figure(figsize=(12, 5.8), layout="compressed")
    figure.suptitle(f"Coherence {advice.coherence:.2f} at most, between the cells marked ×")
    maps_m = {"Clocks locked": advice.error_m, "Before the lock": advice.unlocked_error_m}
    norm, extent = LogNorm(0.005, 1), (*site.area.x, *site.area.y)
    for axes, (title, error_m) in zip(figure.subplots(1, 2), maps_m.items(), strict=True):
        image = axes.imshow(error_m.T, "YlGnBu", norm, origin="lower", extent=extent, alpha=0.8)
        axes.plot(*advice.alike_m[:, :2].T, "x", color="purple")
        axes.set_title(title)
        draw_plan(axes, site)
    ticks_m = [0.01, 0.03, 0.1, 0.3, 1]
    figure.colorbar(image, label="expected error (m)", ticks=ticks_m, format="%g", extend="both")
    figure.savefig(path, dpi=130)


class SourcePlot:
    """Collects sources, then draws them on the plan, coloured by time."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._values = array("d")

    def add(self, location: Location) -> None:
        for source in location.sources:
            self._values.extend((location.time, source.x, source.y))

    def save(self, path: Path) -> None:
        time_s, x_m, y_m = np.reshape(self._values, (-1, 3)).T
        figure = Figure(figsize=(7, 6), layout="compressed")
        axes = figure.subplots()
        if len(time_s):
            dots = axes.scatter(x_m, y_m, s=16, c=time_s - time_s.min(), rasterized=True)
            figure.colorbar(dots, label="time since the first source (s)")
        draw_plan(axes, self._site)
        figure.savefig(path, dpi=130)
