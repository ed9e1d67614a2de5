"""Seasonal counts at uneven times: simulate, filter, fill a gap and forecast."""

import numpy as np
import pandas as pd

import composable_ssm as cs

truth = cs.OU(0.3, "2D", mean=2.0, family=cs.NegativeBinomial(size=12)) + cs.Seasonal(
    "1D", 2, cs.OU(0.4, "100D")
)
hours = np.cumsum(np.random.default_rng(0).exponential(size=330))
times = pd.Timestamp("2024-05-01") + pd.to_timedelta(hours, "h").round("min")
y = cs.simulate(truth, times, seed=3)["y"].rename("arrivals")
print("Each count, predicted from those before it:")
print(cs.filter(truth, y).predictions.tail(3).round(1))

y = y[(y.index < "2024-05-07") | (y.index >= "2024-05-09")]
fit = cs.fit(cs.OU(family=cs.NegativeBinomial()) + cs.Seasonal("1D", 2), y)
print("\nThe two missing days:")
print(fit.interpolate("6h")["2024-05-07":"2024-05-08"].round(1))
print("\nThe next six hours:")
print(fit.forecast(6, freq="h").round(1))

fit.plot("2D", freq="30min").figure.savefig("counts.png", dpi=150)
print("\nSaved counts.png")
