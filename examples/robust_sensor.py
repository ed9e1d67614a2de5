"""A sensor with spikes: Student-t noise ignores them, and `anomalies` lists them."""

import composable_ssm as cs

y = cs.datasets.temperature()[:200]
y.iloc[[30, 90, 91, 160]] += [12, -9, -11, 15]

fit = cs.fit(cs.Matern(1.5, family=cs.StudentT()) + cs.Seasonal("1D", 2), y)
anomalies = fit.anomalies()
print(anomalies)

ax = fit.plot()
ax.plot(anomalies.index, anomalies["y"], "o", color="crimson", fillstyle="none", markersize=10)
ax.figure.savefig("robust_sensor.png", dpi=150)
print("\nSaved robust_sensor.png")
