"""Laplace and the particle filter: published results, and speed beside `particles`.

Install the peer with `pip install --no-deps particles joblib`.
"""

from common import measure_min_seconds, main, read_dataset, time_call  # isort: skip

import numpy as np
from scipy import special

import composable_ssm as cs


def simulate_counts(rows=1000, harmonics=4):
    model = cs.OU(0.3, 5.0, 2.0, family=cs.Poisson()) + cs.Seasonal(
        24.0, harmonics, cs.OU(0.2, 200.0)
    )
    t = np.cumsum(np.random.default_rng(0).exponential(size=rows))
    return model, cs.simulate(model, t, seed=0)["y"]


def make_peer_model(y, harmonics, values=(0.3, 5.0, 0.2, 200.0)):
    """The same model for `particles`, with all that can be computed ahead."""
    import particles

    t = y.index.to_numpy()
    y = y.to_numpy()
    rng = np.random.default_rng()
    sd = np.r_[values[0], np.full(2 * harmonics, values[2])]
    decay = np.exp(
        -np.diff(t, prepend=t[0])[:, None] / np.r_[values[1], np.full(2 * harmonics, values[3])]
    )
    angles = 2 * np.pi / 24 * np.outer(t, np.arange(1, harmonics + 1))
    design = np.c_[np.ones(len(t)), np.cos(angles), np.sin(angles)]
    noise = sd * np.sqrt(1 - decay**2)
    constant = special.gammaln(y + 1)

    class Lean(particles.FeynmanKac):
        def M0(self, count):
            return sd * rng.standard_normal((count, len(sd)))

        def M(self, row, previous_state):
            return decay[row] * previous_state + noise[row] * rng.standard_normal(
                previous_state.shape
            )

        def logG(self, row, previous_state, state):
            signal = 2.0 + state @ design[row]
            return y[row] * signal - np.exp(signal) - constant[row]

    return Lean(len(t))


def compute_peer_loglik(model, count):
    import particles

    run = particles.SMC(fk=model, N=count, collect="off")
    run.run()
    return run.logLt


def benchmark_particle():
    model, y = simulate_counts()
    lean = make_peer_model(y, 4)
    results = {}
    calls = {
        "particles, 1000": lambda: compute_peer_loglik(lean, 1000),
        "bootstrap, 1000": lambda: cs.loglik(model, y, cs.Particle(1000, "bootstrap")),
        "guided, 32": lambda: cs.loglik(model, y, cs.Particle(32)),
        "guided, 256": lambda: cs.loglik(model, y, cs.Particle(256)),
    }
    for name, call in calls.items():
        seconds = measure_min_seconds(call)
        values = [call() for _ in range(100)]
        results[name] = seconds, seconds * np.var(values, ddof=1)
        speed, efficiency = np.divide(results["particles, 1000"], results[name])
        print(
            f"{name:<16}{seconds * 1e3:7.1f} ms  mean {np.mean(values):.2f}  sd "
            f"{np.std(values):.3f}  {speed:.1f}x as fast  time x variance {efficiency:,.0f}x lower"
        )


def benchmark_laplace():
    _, y = simulate_counts()
    model = cs.OU() + cs.Seasonal(24.0, 3)
    gaussian = measure_min_seconds(lambda: cs.fit(model, np.log1p(y)))
    for family in (cs.Poisson(), cs.NegativeBinomial()):
        for method in (cs.Laplace(), None):
            seconds = measure_min_seconds(
                lambda: cs.fit(model.with_family(family), y, method=method)
            )
            print(f"{family} {method}: {seconds:.3f} s, {seconds / gaussian:.1f} Gaussian fits")


def benchmark_hourly(data):
    y = read_dataset(data, "bike_hourly")["count"]["2012-05-01":][: 8 * 168]
    for family in (cs.Poisson(), cs.NegativeBinomial()):
        model = cs.Brownian(family=family) + cs.Seasonal("7D", 28)
        print(
            f"eight weeks, 57 states, {family}: "
            f"{measure_min_seconds(lambda: cs.fit(model, y)):.2f} s"
        )


def format_ar_parameters(params):
    correlation = np.exp(-1 / params["ou.timescale"])
    innovation = params["ou.sd"] * (1 - correlation**2) ** 0.5
    return f"correlation {correlation:.4f}, innovation sd {innovation:.4f}"


def benchmark_published(data):
    y = read_dataset(data, "polio")["cases"].to_numpy()
    month = np.arange(1, 169)
    waves = [wave(2 * np.pi * month / period) for period in (12, 6) for wave in (np.cos, np.sin)]
    X = np.column_stack([np.ones(168), month / 1000, *waves])

    def make_polio_model(effects, **dynamics):
        fixed = cs.Constant(effects, 0.0)
        return cs.OU(mean=0.0, family=cs.Poisson(), **dynamics) + cs.Regression(range(6), fixed)

    effects = [0.241572, -3.81430, 0.162091, -0.481715, 0.413095, -0.0109086]
    published_model = make_polio_model(
        effects, sd=0.538 / (1 - 0.627366**2) ** 0.5, timescale=-1 / np.log(0.627366)
    )
    print("polio, published: correlation 0.627, innovation sd 0.538, trend -3.81, loglik -248.14")
    print(f"  Laplace loglik there {cs.loglik(published_model, y, cs.Laplace(), t=month, X=X):.3f}")
    for method in (cs.Laplace(), None):
        results = cs.fit(make_polio_model("estimated"), y, "mle", method, t=month, X=X).params
        print(
            f"  {method}: {format_ar_parameters(results)}, trend "
            f"{results['regression.initial_mean'][1]:.3f}"
        )

    returns = read_dataset(data, "pound_dollar")["return_pct"]
    print("pound/dollar, published: correlation 0.9743, innovation sd 0.1697")
    for method in (cs.Laplace(), None):
        model = cs.OU(mean="estimated", family=cs.StochasticVolatility())
        print(
            f"  {method}: "
            f"{format_ar_parameters(cs.fit(model, returns - returns.mean(), 'mle', method).params)}"
        )


def benchmark_real(data):
    coal = read_dataset(data, "coal_disasters").index
    belts = read_dataset(data, "seatbelts")
    seconds, fit = time_call(
        lambda: cs.fit(cs.Brownian(family=cs.Events()), coal, window=("1851-01-01", "1963-01-01"))
    )
    rates = fit.predict(["1870-01-01", "1920-01-01"])["mean"] * 365.2425
    print(f"coal, {seconds:.2f} s: {rates.iloc[0]:.2f} a year in 1870, {rates.iloc[1]:.2f} in 1920")
    vans = (
        cs.Brownian(family=cs.Poisson())
        + cs.Seasonal("year", 5, cs.Constant())
        + cs.Regression("law")
    )
    seconds, fit = time_call(lambda: cs.fit(vans, belts["VanKilled"], X=belts))
    print(
        f"van drivers, {seconds:.2f} s: law "
        f"{fit.coefficients().loc['law', ['mean', 'sd']].round(3).tolist()}"
    )
    bikes = cs.Brownian(family=cs.NegativeBinomial()) + cs.OU() + cs.Seasonal("7D", 28)
    seconds, fit = time_call(lambda: cs.fit(bikes, read_dataset(data, "bike_hourly")["count"]))
    print(f"two years of hourly bikes, {seconds:.1f} s: residual sd {fit.residuals().std():.2f}")


if __name__ == "__main__":
    main(
        benchmark_particle, benchmark_laplace, benchmark_hourly, benchmark_published, benchmark_real
    )
