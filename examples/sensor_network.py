"""From a raw table of sensor observations to a repaired one, and on to a live feed."""

import numpy as np

import composable_ssm as cs

truth = cs.datasets.airports()
past = truth[:-48].copy()
feed = truth[-48:].copy()
past.loc["2013-04-20":"2013-04-23", "EWR temperature"] = np.nan  # an outage
past.loc["2013-05-05":"2013-05-14", "LGA dew point"] += 5  # a calibration error
past.loc["2013-05-20":"2013-05-21", "JFK temperature"] = 17.2  # a stuck sensor
raw = past.melt(ignore_index=False, var_name="sensor", value_name="celsius").reset_index()

panel = cs.Panel(raw, time="time", value="celsius", keys="sensor")
fit = cs.fit(cs.suggest(panel), panel)
faults = fit.faults()
print(faults[faults["kind"] != "spike"].sort_values("p_value").round({"size": 1}).to_string())

repaired = fit.fill(repair=True).unstack("sensor")
damaged = past.ne(truth[:-48]) & truth[:-48].notna()
error = (repaired - truth[:-48]).abs()[damaged].mean().dropna()
print(f"\nMean error in °C where the table was damaged:\n{error.round(2).to_string()}")

stream = fit.stream(lateness="2h")
feed.loc[feed.index[10], "LGA temperature"] = 999.0
for time, observations in feed.drop(columns="EWR dew point").iterrows():
    table = stream.update(time, observations)
    for sensor, _ in table.index[table["set_aside"]]:
        print(f"\nSet aside at {time}: {sensor} read {observations[sensor]}")
silent = stream.predict([stream.time]).loc["EWR dew point", "mean"].item()
print(f"The silent sensor would read {silent:.1f}; it was {feed['EWR dew point'].iloc[-1]}")

fit.plot().savefig("sensor_network.png", dpi=150)
print("\nSaved sensor_network.png")
