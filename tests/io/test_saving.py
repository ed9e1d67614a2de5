import decimal
import json
import os
import pickle
import tracemalloc
import uuid
import zipfile
from importlib import resources
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import released
from dateutil import tz
from helpers import Spiral
from numpy.testing import assert_allclose
from pandas.tseries.holiday import USFederalHolidayCalendar
from scipy import stats

import composable_ssm as cs
from composable_ssm.io import archive, codec

Y = cs.datasets.delays()[:60].astype(float).mask(lambda y: y.index.day == 9)
MODEL = cs.OU(stats.halfnorm(scale=2), family=cs.NegativeBinomial(link="softplus")) + (
    cs.Seasonal("7D", 2, cs.OU(timescale=np.inf)) + cs.Regression(["a", 3], name="effects")
)
X = {"a": np.cos(np.arange(60)), 3: np.arange(60) > 40}
FIXTURES = released.FIXTURE_DIRECTORY


def save_and_load(saved_object, directory):
    saved_object.save(directory / "file")
    return cs.load(directory / "file")


def test_models_round_trip_with_their_tree_structure(tmp_path):
    for model in (
        MODEL,
        Spiral(1.0) + cs.Constant(),
        sum([cs.OU()] * 1200),
        cs.OU(family=cs.Events((Y.index[0], "2014-01-01"))),
    ):
        loaded = save_and_load(model, tmp_path)
        assert (loaded, repr(loaded)) == (model, repr(model))
    assert save_and_load(MODEL, tmp_path).right == MODEL.right


@pytest.mark.parametrize(
    "verb", [cs.fit, lambda *args, **kwargs: cs.sample(*args, 60, seed=1, **kwargs)]
)
def test_results_round_trip_exactly(verb, tmp_path):
    result = verb(MODEL, Y.tz_localize("America/New_York"), X=X)
    for loaded in (save_and_load(result, tmp_path), pickle.loads(pickle.dumps(result))):
        assert (loaded.model, loaded.priors, loaded.loglik) == (
            result.model,
            result.priors,
            result.loglik,
        )
        for call in (
            lambda r: r.forecast(3, X={"a": 0, 3: 1}),
            lambda r: r.paths(None, 3),
            lambda r: r.fill(),
            lambda r: r.summary(),
        ):
            assert call(loaded).equals(call(result))
    assert (tmp_path / "file").stat().st_size < 20_000


@pytest.mark.parametrize(
    "index",
    [
        Y.index.to_period("D"),
        Y.index.date,
        Y.index.strftime("%Y-%m-%d"),
        Y.index.tz_localize("UTC").as_unit("s"),
        Y.index.tz_localize("+05:30"),
        Y.index.tz_localize("dateutil/Europe/London"),
        Y.index - Y.index[0],
        pd.RangeIndex(60),
        np.arange(60) / 7,
    ],
)
def test_every_index_type_round_trips(index, tmp_path):
    fit = cs.fit(cs.Brownian(), Y.set_axis(index).rename(("a", 1)))
    loaded = save_and_load(fit, tmp_path)
    assert loaded.fill().to_string() == fit.fill().to_string()
    assert loaded.forecast(2).to_string() == fit.forecast(2).to_string()


def rewrite_manifest(path, transform, update_checksum=False):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    members["manifest.json"] = transform(members["manifest.json"])
    if update_checksum:
        del members["checksum"]
        members["checksum"] = archive.compute_checksum(members[name] for name in sorted(members))
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "not a valid"),
        (lambda path: path.write_bytes(pickle.dumps(1)), "not a valid"),
        (
            lambda path: rewrite_manifest(path, lambda text: text.replace(b"1.5", b"2.5")),
            "truncated, edited",
        ),
        (
            lambda path: rewrite_manifest(
                path, lambda text: text.replace(b'"version": 3', b'"version": 4')
            ),
            "Upgrade",
        ),
        (
            lambda path: rewrite_manifest(
                path, lambda text: text.replace(b'"OU"', b'"os.system"'), True
            ),
            "not imported",
        ),
    ],
)
def test_corrupt_files_are_rejected(harm, message, tmp_path):
    cs.OU(1.5).save(tmp_path / "file")
    harm(tmp_path / "file")
    with pytest.raises(ValueError, match=message):
        cs.load(tmp_path / "file")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    cs.OU(1.0).save(tmp_path / "file")

    def raise_disk_full(_):
        raise OSError("disk full")

    class Own(stats.rv_continuous):
        pass

    with pytest.raises(TypeError, match="cannot be saved"):
        cs.OU(Own(a=0, name="norm")()).save(tmp_path / "file")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        cs.OU(2.0).save(tmp_path / "file")
    assert os.listdir(tmp_path) == ["file"]
    assert cs.load(tmp_path / "file") == cs.OU(1.0)


def test_the_first_version_1_files_open():
    """The values beside them are what the objects gave when they were saved."""
    assert cs.load(FIXTURES / "model-1.cssm") == MODEL
    for name, expected in json.loads((FIXTURES / "means-1.json").read_text()).items():
        actual = cs.load(FIXTURES / f"{name}-1.cssm").predict(
            ["2013-03-05T00:00Z"], X={"a": 0, 3: 1}
        )
        assert_allclose(actual["mean"], expected, 0.02 if "posterior" in name else 1e-6)


def test_version_2_alternatives_open():
    # They are unequal only in the table of dates, which a migration builds by version 2 rules.
    assert repr(cs.load(FIXTURES / "model-2.cssm")) == repr(released.ALTERNATIVES)


EXPECTED_RESULTS = {
    (name, version): answers
    for version in (1, 2)
    for name, answers in json.loads((FIXTURES / f"answers-{version}.json").read_text()).items()
}
# These results depend on random draws, whose order is not part of the format.
MONTE_CARLO_PREFIXES = ("particles", "simulating", "sampled", "priors", "events")


@pytest.mark.parametrize(("name", "version"), EXPECTED_RESULTS)
def test_released_files_answer_as_they_did_and_can_be_saved_again(name, version, tmp_path):
    released.make_pendulum()  # registers its drift function for `load`
    saved_object = cs.load(FIXTURES / f"{name}-{version}.cssm")
    reloaded = save_and_load(saved_object, tmp_path)
    actual = released.run_queries(name, saved_object)
    np.testing.assert_equal(released.run_queries(name, reloaded), actual)
    for query, expected in EXPECTED_RESULTS[name, version].items():
        stored = query in ("params", "draws", "population", "loadings")
        if name.startswith("horizon") and version == 1 and query == "signal":
            # Its interval broke the bound of -0.5 then.
            expected = np.maximum(expected, -0.5)
        if (name, query) == ("neighbours", "gap"):
            # A file holds no imputer. It is learned again, without the rows that today's fault
            # detection flags, so a fill agrees only to within the saved sd.
            mean, _, sd, _, _ = np.reshape(expected, (-1, 5)).T
            assert (np.abs(actual[query][::5] - mean) < sd).all()
        elif stored or not name.startswith(MONTE_CARLO_PREFIXES):
            assert_allclose(actual[query], expected, 1e-3 if "counts" in name else 1e-6, 1e-9)
        else:
            tolerance = 0.06 * np.nanmax(np.abs(expected))
            assert_allclose(actual[query], expected, atol=tolerance, err_msg=query)


def test_the_manual_names_every_field_of_the_format():
    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    for schema in codec.SCHEMAS.values():
        (row,) = [line for line in page.splitlines() if line.startswith(f"| `{schema.name}` |")]
        assert all(f"`{field}`" in row for field in schema.fields), schema.name


KEYS = {
    "ordered": pd.Categorical(["small", "medium", "large"], ["small", "medium", "large"], True),
    "cut": pd.cut([1, 5, 9], 3),
    "uuid": [uuid.UUID(int=number) for number in range(3)],
    "decimal": [decimal.Decimal(text) for text in ("0.1", "0.25", "7")],
    "nullable": pd.array([1, 2, 3], "Int64"),
    "dates": pd.date_range("2020-01-01", periods=3, tz="UTC"),
}


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("keys", [["key"], ["key", "other"]])
def test_every_key_type_round_trips(kind, keys, tmp_path):
    frame = pd.DataFrame({"key": KEYS[kind], "other": "x"}).loc[np.tile(range(3), 6)]
    frame = frame.assign(time=np.arange(18) // 3, y=np.cos(np.arange(18) ** 2))
    fit = cs.fit(cs.Brownian(), cs.Panel(frame, "time", "y", keys), pool="none")
    loaded = save_and_load(fit, tmp_path)
    for by in (None, ["key"]):
        pd.testing.assert_frame_equal(loaded.forecast(2, by=by), fit.forecast(2, by=by))


def test_a_zone_from_a_file_is_saved_by_name_or_refused(tmp_path):
    source = resources.files("tzdata") / "zoneinfo" / "Europe" / "London"
    (tmp_path / "localtime").symlink_to(source)
    (tmp_path / "nameless").write_bytes(source.read_bytes())
    assert str(encode_and_decode(tz.tzfile(str(tmp_path / "localtime")))) == "Europe/London"
    with pytest.raises(TypeError, match="named time zones"):
        encode_and_decode(tz.tzfile(str(tmp_path / "nameless")))


def encode_and_decode(value):
    return codec.decode_value(codec.encode_value(value, {}), None, {}, {})


@pytest.mark.parametrize(
    "freq",
    [
        pd.offsets.CustomBusinessDay(weekmask="Mon Tue Sun", holidays=["2019-04-02"]),
        pd.offsets.CustomBusinessDay(calendar=USFederalHolidayCalendar()),
        pd.offsets.BusinessHour(start="08:00", end="11:00"),
        "WOM-3FRI",
    ],
)
def test_a_calendar_is_saved(freq, tmp_path):
    index = pd.date_range("2019-01-02", periods=60, freq=freq)
    fit = cs.fit(cs.Brownian(), Y[:30].set_axis(index[:30]))
    for saved_object in (fit, fit.stream()):
        assert list(save_and_load(saved_object, tmp_path).forecast(30).index) == list(index[30:])


@pytest.mark.parametrize("name", ["other.bin", "manifest.json", "0123456789abcdef.npy"])
def test_invalid_archive_is_rejected_with_bounded_memory(name, tmp_path):
    with zipfile.ZipFile(tmp_path / "file", "w", zipfile.ZIP_DEFLATED) as file:
        header = b'{"format": "composable_ssm", "version": 2'
        members = {"manifest.json": header, "checksum": b"0", name: header + bytes(2**26)}
        for member, content in members.items():
            file.writestr(member, content)
    del members, content
    tracemalloc.start()
    with pytest.raises(ValueError, match="not a valid"):
        cs.load(tmp_path / "file")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def test_any_damaged_byte_gives_a_clear_error_or_is_harmless(tmp_path):
    cs.OU(1.5).save(tmp_path / "file")
    original_bytes = (tmp_path / "file").read_bytes()
    rejected_count = 0
    for offset in range(len(original_bytes)):
        damaged = bytearray(original_bytes)
        damaged[offset] ^= 0xFF
        (tmp_path / "file").write_bytes(damaged)
        try:
            assert cs.load(tmp_path / "file") == cs.OU(1.5)
        except ValueError as error:
            rejected_count += "not a valid" in str(error)
            assert "not a valid" in str(error)  # noqa: PT017
    assert rejected_count > len(original_bytes) / 2


def test_errors_name_the_requested_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere.model\.cssm"):
        cs.OU().save(tmp_path / "nowhere" / "model.cssm")
    cs.OU().save(tmp_path / "file")
    with pytest.raises(TypeError, match="not a Fit"):
        cs.load(tmp_path / "file", cs.Fit)
