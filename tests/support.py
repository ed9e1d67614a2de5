"""The support matrix of functions, models and methods. Run this to regenerate docs/support.md."""

from pathlib import Path

import numpy as np
from scipy import stats

import composable_ssm as cs

PAGE_PATH = Path(__file__).parents[1] / "docs" / "support.md"
PAGE_TEMPLATE = """\
# Supported combinations

The table shows which of `loglik`, `filter`, `fit`, `sample` and `backtest` accept each `method=`.
The others raise an error that lists the valid methods. *Gaussian* includes `LogNormal` and `Power`
without censoring or bounds, and *nonlinear* includes neural networks.

{table}

Panels support built-in leaves, your own processes and `Shared`, with any family but `Events`.

`python tests/support.py` generates this page by running every cell. The tests run them again, and
compare the results with the default engine's.
"""
FUNCTION_NAMES = "loglik", "filter", "fit", "sample", "backtest"
TIMES = np.arange(8.0)
METHODS = {
    "default": None,
    "Kalman": cs.Kalman(),
    "Laplace": cs.Laplace(),
    "Particle": cs.Particle(1500),
    "Extended": cs.Extended(),
    "Unscented": cs.Unscented(),
    "MovingHorizon": cs.MovingHorizon(3),
}
FAMILIES = {"Gaussian": cs.Gaussian(0.7), "other": cs.Poisson()}


def compute_next_state(x, size):
    return 0.6 * x


def compute_noise_sd(size):
    return 0.8 * size


def make_leaf(kind, size):
    """The same autoregression, of stationary sd `size`, written three ways."""
    start = {"initial_mean": 0.0, "initial_cov": 0.25, "named": {"size": size}}
    if kind in ("built-in", *SWITCHING_LEAVES):
        return cs.OU(size, -1 / np.log(0.6), 0.0, initial_mean=0.0, initial_sd=0.5)
    if kind == "linear system":
        return cs.LinearRecurrence(0.6, noise=compute_noise_sd, output=1.0, **start)
    return cs.Recurrence(compute_next_state, compute_noise_sd, **start)


# Their effects are negligible, so every kind of model has the same expected results.
SWITCHING_LEAVES = {
    "with `Jumps`": cs.Jumps(0.01, 0.02, 0.01),
    "with `Volatility`": cs.Volatility(cs.OU(0.01, 2.0, 0.0)),
}
LEAF_KINDS = ["built-in", *SWITCHING_LEAVES, "linear system", "nonlinear"]


def make_model(kind, family, size=0.5):
    model = make_leaf(kind, size) + cs.Constant(1.0, 0.3)
    if kind in SWITCHING_LEAVES:
        model += SWITCHING_LEAVES[kind]
    return model.with_family(FAMILIES[family])


def simulate_observations(family):
    return cs.simulate(make_model("built-in", family), TIMES, seed=1)["y"]


def make_calls(kind, family, method):
    """Return one call per API function, giving numbers on which valid engines should agree."""
    bound = make_model(kind, family)
    unbound = make_model(kind, family, stats.lognorm(0.2, scale=0.5))
    y = simulate_observations(family)
    methods = dict.fromkeys(FUNCTION_NAMES, METHODS[method])
    if method == "Particle" and kind in SWITCHING_LEAVES:
        # Each particle is a Kalman filter here, so the more expensive calls use fewer.
        methods |= dict.fromkeys(["filter", "backtest"], cs.Particle(400))
        methods |= dict.fromkeys(["fit", "sample"], cs.Particle(50))

    def collect_predictions(result):
        tables = (
            result.predict([3, 10]),
            result.stream().predict([10]),
            result.components([3]).drop(columns=["jumps", "volatility"], level=0, errors="ignore"),
            result.anomalies(1)[["expected"]],
        )
        return np.concatenate(
            [
                *(np.ravel(table.filter(regex="mean|sd|expected")) for table in tables),
                result.paths([10], 500).mean(axis=1),
            ]
        )

    return {
        "loglik": lambda: cs.loglik(bound, y, methods["loglik"], seed=0),
        "filter": lambda: cs.filter(bound, y, methods["filter"], seed=0).predictions[
            ["mean", "sd"]
        ],
        "fit": lambda: collect_predictions(cs.fit(unbound, y, method=methods["fit"])),
        "sample": lambda: collect_predictions(
            cs.sample(unbound, y, 20, 2, methods["sample"], seed=0)
        ),
        "backtest": lambda: cs.backtest(bound, y, 2, 2, method=methods["backtest"])[["mean", "sd"]],
    }


def run_cell(kind, family, method):
    """Call every function, and return the results of those that accept ``method``, by name."""
    results = {}
    for function_name, call in make_calls(kind, family, method).items():
        try:
            results[function_name] = call()
        except ValueError as error:
            if "Leave method out, or use" not in str(error):
                raise
    return results


def format_cell(results):
    rejected = [f"`{name}`" for name in FUNCTION_NAMES if name not in results]
    if not results:
        return "no"
    return f"all but {', '.join(rejected)}" if rejected else "all"


def render_page(get_cell):
    """Return the page, with the text ``get_cell(kind, family, method)`` in each cell."""
    rows = [
        ["Leaves", "Family", *METHODS],
        ["---"] * (2 + len(METHODS)),
        *(
            [kind, family, *(get_cell(kind, family, method) for method in METHODS)]
            for kind in LEAF_KINDS
            for family in FAMILIES
        ),
    ]
    return PAGE_TEMPLATE.format(table="\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    page = render_page(lambda *cell: format_cell(run_cell(*cell)))
    PAGE_PATH.write_text(page, encoding="utf-8")
