"""Fill the gaps in an uneven temperature record, forecast it, and save a plot."""

import composable_ssm as cs

y = cs.datasets.temperature()
model = cs.Brownian() + cs.OU() + cs.Seasonal("1D", harmonics=4)

fit = cs.fit(model, y)
print(fit.summary(), end="\n\n")
print(fit.interpolate("10min").round(2), end="\n\n")
print(fit.forecast("2D").round(2).head(12))

fit.plot("2D").figure.savefig("quickstart.png", dpi=150)
print("\nSaved quickstart.png")
