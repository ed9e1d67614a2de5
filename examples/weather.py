"""Four weather sensors as one linear system, with every matrix learned from the data."""

import composable_ssm as cs

y = cs.datasets.weather()
past = y[:-24]
future = y[-24:]
means = past.mean()

model = cs.LinearRecurrence(states=6)
fit = cs.fit(model, past - means, estimator="em")
print(f"EM took the log-likelihood from {fit.trace[0]:.0f} to {fit.trace[-1]:.0f}.")

forecast = fit.forecast("1D")
for name in y:
    errors = forecast[name]["mean"] + means[name] - future[name]
    inside = (future[name] - means[name]).between(forecast[name]["lower"], forecast[name]["upper"])
    print(f"{name}: RMSE {(errors**2).mean() ** 0.5:.2f}, {inside.mean():.0%} within the interval")

fit.plot("1D")[0].figure.savefig("weather.png", dpi=150)
print("\nSaved weather.png")
