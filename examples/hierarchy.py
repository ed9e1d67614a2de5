"""Simulated monthly sales of stores in two states: pooled forecasts whose totals add up."""

import numpy as np
import pandas as pd

import composable_ssm as cs

rng = np.random.default_rng(0)
months = pd.date_range("2021-01-01", periods=36, freq="MS")
season = 0.3 * np.cos(2 * np.pi * months.month.to_numpy() / 12)
economy = {state: rng.normal(0, 0.06, 36).cumsum() for state in ("east", "west")}
sales = pd.concat(
    pd.DataFrame({"month": months, "state": state, "store": store})
    .assign(sales=rng.poisson(rng.uniform(15, 150) * np.exp(season + economy[state])))
    .tail(5 if store == 2 else 36)  # the third store of each state has just opened
    for state in economy
    for store in range(6)
)

panel = cs.Panel(sales, time="month", value="sales", keys=["state", "store"])
model = (
    cs.Shared(cs.Brownian(), by="state")
    + cs.Constant(family=cs.NegativeBinomial())
    + cs.Seasonal("year", 2)
)
fit = cs.fit(model, panel)
print(fit.summary())
print("\nA new store takes its seasonal pattern from the others:")
print(fit["east", 2].forecast(6).round(1))
print("\nBy state, and in all:")
print(fit.forecast(2, by=["state"]).round(1))
print(fit.forecast(2, by=[]).round(1))

fit.plot(12, keys=fit.keys[:6]).savefig("hierarchy.png", dpi=150)
print("\nSaved hierarchy.png")
