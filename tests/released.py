"""One object of every saved type, and the queries whose results must stay stable.

For a release that raises the format version, import this and call `write_fixtures(version)`. That
adds the objects and their results to tests/saved. Existing files there never change.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import composable_ssm as cs
from composable_ssm import neural

FIXTURE_DIRECTORY = Path(__file__).parent / "saved"
COUNTS = cs.datasets.delays()[:42].astype(float).mask(lambda y: y.index.day == 9)
DAYS = pd.date_range(COUNTS.index[0], periods=46)
X = pd.DataFrame({"u": np.cos(np.arange(46.0)), "v": np.arange(46) % 3}, DAYS)
WEATHER = cs.datasets.weather().iloc[:40, :2]
WAVE = pd.Series(np.sin(np.arange(30) / 3) + 0.1 * np.cos(np.arange(30.0) ** 2), np.arange(30.0))
WIDE = pd.DataFrame({name: COUNTS.shift(lag).add(9 * lag) for lag, name in enumerate("abcd")})
LONG = (
    WIDE.assign(empty=np.nan)
    .reset_index()
    .melt("time")
    .assign(region=lambda frame: np.where(frame["variable"] < "c", "north", "south"))
)
ALTERNATIVES = (cs.Trend() | cs.OU() + cs.Jumps()) + cs.Holidays("GB", named=["Christmas Day"])
FAST_SAMPLING_OPTIONS = {"draws": 40, "chains": 2, "seed": 1, "progress": False}


def sway(x, rate):
    return -rate * np.sin(x)


def make_pendulum():
    return cs.SDE(
        sway, 0.4, initial_mean=0.0, initial_cov=1.0, named={"rate": 0.3}, family=cs.Gaussian(0.2)
    )


def make_explicit_prior_model():
    """Return a model with a SciPy prior on every role, since format 1 scaled draws by role."""
    sd_prior = stats.halfnorm(scale=60)
    timescale_prior = stats.lognorm(1.5, scale=8)
    return (
        cs.Trend(stats.halfnorm(scale=5), stats.halfnorm(scale=1), timescale_prior)
        + cs.OU(sd_prior, timescale_prior, stats.norm(0, 20))
        + cs.Brownian(stats.halfnorm(scale=3), stats.norm(0, 2))
        + cs.Cycle(stats.uniform(3, 9), sd_prior, timescale_prior)
        + cs.Seasonal("7D", 2, cs.OU(sd_prior, stats.lognorm(1, scale=300)), decay=stats.norm(1, 1))
        + cs.Regression(["u", "v"], cs.OU(sd_prior, timescale_prior))
    ).with_family(cs.Gaussian(sd_prior))


def train_network():
    frame = pd.DataFrame({"u": np.cos(np.arange(120.0) ** 2)}, np.arange(120.0))
    frame["y"] = frame["u"].ewm(3).mean().shift(fill_value=0.0)
    spec = neural.StateSpace(1, "u", "y", hidden=(4,), window=3)
    options = {"optimizer": "adam", "steps": 20, "horizon": 5, "batch": 8, "finish": False}
    return neural.train(spec, frame, seed=0, progress=False, **options), frame


def build_objects():
    gaussian = cs.Trend() + cs.Matern(1.5) + cs.Seasonal("7D", 2) + cs.Regression(["u", "v"])
    counts = cs.Brownian(family=cs.NegativeBinomial()) + cs.Seasonal("7D", 1)
    shared = cs.Brownian() + cs.Shared(cs.OU(), by="region")
    panel = cs.Panel(LONG, time="time", value="value", keys=["region", "variable"])
    horizon = cs.MovingHorizon(3, lower=-0.5)
    net, frame = train_network()
    results = {
        "gaussian": cs.fit(gaussian, COUNTS, X=X),
        "lognormal": cs.fit(cs.OU(family=cs.LogNormal()), COUNTS.tz_localize("Europe/London")),
        "counts": cs.fit(counts, COUNTS, exposure=2.0),
        "laplace": cs.fit(counts, COUNTS, method=cs.Laplace()),
        "particles": cs.fit(counts, COUNTS, method=cs.Particle(50)),
        "events": cs.fit(
            cs.OU(family=cs.Events(cells=40)), WAVE.abs().cumsum().to_numpy(), window=(0, 29)
        ),
        "outputs": cs.fit(cs.LinearRecurrence(states=2), WEATHER, "em"),
        "unscented": cs.fit(make_pendulum(), WAVE),
        "extended": cs.fit(make_pendulum(), WAVE, method=cs.Extended()),
        "simulating": cs.fit(make_pendulum(), WAVE, method=cs.Particle(50)),
        "horizon": cs.fit(make_pendulum(), WAVE, method=horizon),
        "neural": cs.fit(net.as_leaf(), frame["y"].iloc[:30], X=frame[["u"]].iloc[:30]),
        "priors": cs.sample(make_explicit_prior_model(), COUNTS, X=X, **FAST_SAMPLING_OPTIONS),
        "sampled-counts": cs.sample(
            counts.with_family(cs.NegativeBinomial(stats.gamma(2, scale=5))),
            COUNTS,
            **FAST_SAMPLING_OPTIONS,
        ),
    }
    results |= {f"{name}-stream": result.stream() for name, result in results.items()}
    with warnings.catch_warnings(action="ignore"):
        return results | {
            "network": net,
            "unpooled": cs.fit(counts, panel, pool="none"),
            "pooled": cs.fit(cs.Brownian() + cs.Seasonal("7D", 2, cs.Constant()), cs.Panel(WIDE)),
            "shared": cs.fit(shared, panel),
            "shared-counts": cs.fit(shared.with_family(cs.Poisson()), panel),
            "sampled-panel": cs.sample(cs.Brownian(), panel, **FAST_SAMPLING_OPTIONS),
            "sampled-shared": cs.sample(shared, panel, **FAST_SAMPLING_OPTIONS),
        }


def build_version_2_objects():
    """Return the kinds of object that version 2 of the format added."""
    level = cs.Brownian() + cs.Jumps()
    volatile = cs.OU() + cs.Volatility(cs.OU())
    dated = cs.Constant() + cs.Holidays("US", after=1) + cs.Calendar("month end")
    meter_index = pd.IntervalIndex.from_breaks(DAYS[[0, 4, 9, 11, 19, 24, 30, 38]], closed="left")
    meter = pd.Series([41.0, 48, 22, 85, 47, 66, 90], meter_index)
    weekdays = COUNTS[COUNTS.index.day_of_week != 6]
    results = {
        "suggested": cs.fit(cs.suggest(COUNTS), COUNTS),
        "alternatives": cs.fit(cs.Brownian() | cs.OU(family=cs.Power(0.5)), COUNTS),
        "jumps": cs.fit(level, COUNTS),
        "particles-jumps": cs.fit(level, COUNTS, method=cs.Particle(50), seed=1),
        "volatility": cs.fit(volatile, COUNTS),
        "holidays": cs.fit(dated, cs.datasets.delays()),
        "bounded": cs.fit(cs.OU(family=cs.Gaussian(bounds=(0, 80))), COUNTS.clip(upper=80)),
        "censored": cs.fit(cs.OU(), COUNTS.clip(upper=80), censored=(COUNTS > 80) * 1),
        "schedule": cs.fit(cs.Brownian(), weekdays),
    }
    results |= {f"{name}-stream": result.stream() for name, result in results.items()}
    results["intervals"] = cs.fit(cs.Brownian(), meter, aggregate="sum")
    results["late-stream"] = cs.fit(cs.Brownian(), COUNTS[:-3]).stream(lateness="3D")
    results["late-stream"].update(COUNTS[-3:])
    results["late-stream"].update(pd.Timestamp("2033-01-01"), 50.0)

    sensors = cs.datasets.airports().iloc[:150, :3].tz_localize(None)
    sensors = sensors.set_axis(pd.date_range(end=DAYS[41], periods=150))
    sensors.iloc[110:120, 0] = np.nan
    sales = LONG[LONG["value"] > 30]
    keys = {"time": "time", "value": "value", "keys": ["region", "variable"]}
    ended = WIDE.assign(d=WIDE["d"][:30])
    panels = {
        "neighbours": cs.fit(cs.Brownian() + cs.Neighbours(), cs.Panel(sensors)),
        "absent": cs.fit(cs.Brownian(), cs.Panel(sales, **keys, absent="zero")),
        "ended": cs.fit(cs.Brownian(), cs.Panel(ended, ended=["d"])),
        "panel-alternatives": cs.fit(cs.Brownian() | cs.OU(), cs.Panel(WIDE)),
        "panel-shared": cs.fit(cs.Brownian() + cs.Shared(cs.OU()), cs.Panel(WIDE)),
    }
    panels |= {f"{name}-stream": result.stream() for name, result in panels.items()}
    panels["shared-jumps"] = cs.fit(level + cs.Shared(cs.OU()), cs.Panel(WIDE))
    newcomer = pd.DataFrame({"a": [55.0], "new": [np.nan]}, DAYS[[42]])
    panels["newcomer"] = cs.fit(cs.Brownian(), cs.Panel(WIDE)).update(cs.Panel(newcomer))
    results["member"] = panels["panel-shared"]["b"]
    results["in-network"] = panels["neighbours"][sensors.columns[0]]
    return results | panels


def make_future_data(name):
    """Return two future times, observations at those times, and their inputs."""
    base_name = name.removesuffix("-stream")
    if base_name == "outputs":
        times = WEATHER.index[-1] + pd.to_timedelta([1, 2], "h")
        return times, WEATHER.iloc[-2:].set_axis(times), {}
    if base_name in ("events", "unscented", "extended", "simulating", "horizon", "neural"):
        inputs = {"X": {"u": 0.5}} if base_name == "neural" else {}
        return [30.0, 31.0], pd.Series([1.0, 0.0], [30.0, 31.0]), inputs
    times = DAYS[-2:].tz_localize("Europe/London") if base_name == "lognormal" else DAYS[-2:]
    if base_name == "holidays":
        times = pd.DatetimeIndex(["2014-01-01", "2014-01-31"])
    inputs = {"gaussian": {"X": X}, "priors": {"X": X}, "counts": {"exposure": 3.0}}
    return times, pd.Series([60.0, 75.0], times), inputs.get(base_name, {})


def run_queries(name, saved_object):
    """Return the results of standard queries on ``saved_object``, as lists of floats by name."""
    if name == "network":
        results = {
            "evaluate": np.concatenate(saved_object.evaluate([0.3], [0.2])),
            "noise": saved_object.noise,
        }
        return {query: np.ravel(table).tolist() for query, table in results.items()}
    times, observations, inputs = make_future_data(name)
    results = {"signal": saved_object.predict(times, kind="signal", **inputs)}
    if not isinstance(saved_object, cs.PanelStream):
        results["loglik"] = saved_object.loglik
    results["predict"] = saved_object.predict(times, **inputs)
    if isinstance(saved_object, cs.PanelStream):
        results["total"] = saved_object.predict(times, by=[])[["mean", "sd"]]
        values = dict.fromkeys(saved_object.keys[:2], 20.0)
        if name == "absent-stream":  # release 0.2.0 wrongly read later absent rows as missing
            saved_object.update(cs.Panel(pd.DataFrame(values, times[:1]), absent="missing"))
        else:
            saved_object.update(times[0], values)
        results["update"] = saved_object.predict(times[1:])
    elif isinstance(saved_object, cs.Stream):
        table = saved_object.update(observations, **inputs)
        # Later releases have this column too.
        results["update"] = table.loc[:, table.columns.get_level_values(-1) != "set_aside"]
    elif isinstance(saved_object, cs.PanelResult):
        with warnings.catch_warnings(action="ignore"):
            results["total"] = saved_object.predict(times, by=[])[["mean", "sd"]]
        results |= {"params": saved_object.params, "population": saved_object.population}
        results |= {
            "loadings": saved_object.loadings,
            "gap": saved_object.predict(DAYS[[8]], kind="signal"),
        }
    else:
        results["params"] = np.concatenate(
            [np.ravel(value) for value in saved_object.params.values()]
        )
        results["fill"] = saved_object.fill()
    if isinstance(saved_object, cs.Posterior):
        results["draws"] = [draws[0, :3] for key, draws in saved_object.draws.items() if "." in key]
    return {query: np.ravel(table).tolist() for query, table in results.items()}


def write_fixtures(version):
    ALTERNATIVES.save(FIXTURE_DIRECTORY / f"model-{version}.cssm")
    recorded = {}
    for name, saved_object in (build_objects() | build_version_2_objects()).items():
        saved_object.save(FIXTURE_DIRECTORY / f"{name}-{version}.cssm")
        recorded[name] = run_queries(name, saved_object)
    (FIXTURE_DIRECTORY / f"answers-{version}.json").write_text(json.dumps(recorded) + "\n")
