"""Draws the manual's pictures: the gallery, and whatever each guide's code plots."""

import contextlib
import re
import runpy
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import composable_ssm as cs

DOCS = Path(__file__).resolve().parent
DAYS = pd.date_range("2024-10-01", periods=120)
LEAVES = {
    "Constant": cs.Constant(0, 1),
    "Brownian": cs.Brownian(1, 0, 0, 0),
    "Trend": cs.Trend(0, 0.1, "30D", 0, 0, 0, 0.3),
    "OU": cs.OU(1, "5D"),
    "Matern": cs.Matern(2.5, 1, "8D"),
    "Cycle": cs.Cycle("25D", 1, "80D"),
    "Seasonal": cs.Seasonal("40D", 3, cs.Constant(0, 1)),
    "Regression": cs.Regression("x", cs.Constant(0, 1)),
    "Holidays": cs.Holidays("US", process=cs.Constant(0, 1)),
    "Calendar": cs.Calendar("month end", cs.Constant(0, 1)),
    "Jumps": cs.Jumps(0.02, 1, 0.02),
    "Volatility": cs.OU(1, "1h") + cs.Volatility(cs.OU(1, "30D")),
}
FAMILIES = {
    "Gaussian": cs.Gaussian(0.3),
    "Gaussian, with bounds": cs.Gaussian(0.3, bounds=(0, None)),
    "StudentT": cs.StudentT(0.2, 2),
    "Power": cs.Power(0.5, sd=0.3),
    "LogNormal": cs.LogNormal(0.3),
    "Gamma": cs.Gamma(5),
    "Poisson": cs.Poisson(),
    "NegativeBinomial": cs.NegativeBinomial(1.5),
    "ZeroInflatedPoisson": cs.ZeroInflatedPoisson(0.4),
    "Bernoulli": cs.Bernoulli(),
    "Beta": cs.Beta(20),
    "StochasticVolatility": cs.StochasticVolatility(),
}


def draw_gallery(name, components, draw):
    figure, axes = plt.subplots(4, 3, figsize=(9, 6), layout="constrained")
    for ax, (title, component) in zip(axes.flat, components.items(), strict=True):
        draw(ax, component)
        ax.set(xticks=[], title=title)
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / f"gallery-{name}.png", dpi=90)
    plt.close(figure)


def draw_leaf(ax, leaf):
    inputs = {"X": {"x": np.arange(120) % 45 > 30}} if leaf.columns_read else {}
    for seed in range(3):
        drawn = cs.simulate(leaf.with_family(cs.Gaussian(0)), DAYS, seed=seed, **inputs)
        ax.plot(drawn["y"], linewidth=0.9)


def draw_family(ax, family):
    wave = cs.Seasonal(80.0, 1, cs.Constant([0, 1.8], 0)) + cs.Constant(0.5, 0)
    ax.plot(cs.simulate(wave.with_family(family), np.arange(160), seed=0)["y"], "k.", markersize=3)


def draw_guide_figures(page):
    code = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("page.py").write_text("\n".join(code), encoding="utf-8")
        runpy.run_path("page.py")
    for count, number in enumerate(plt.get_fignums(), 1):
        plt.figure(number).savefig(DOCS / "images" / f"{page.stem}-{count}.png", dpi=90)
    plt.close("all")


if __name__ == "__main__":
    draw_gallery("leaves", LEAVES, draw_leaf)
    draw_gallery("families", FAMILIES, draw_family)
    for page in sorted(DOCS.glob("guides/*.md")):
        draw_guide_figures(page)
