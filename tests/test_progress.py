import io
import sys
import time

import pytest

import composable_ssm as cs
from composable_ssm import _progress
from composable_ssm.inference.predictive.predictor import Predictor


class Terminal(io.StringIO):
    def isatty(self):
        return True


class NotebookOutput(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture(autouse=True)
def shorten_delay(monkeypatch):
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(_progress, "_REFRESH_SECONDS", 0.01)


def wait_for_output(stream, timeout):
    deadline = time.monotonic() + timeout
    while not stream.getvalue() and time.monotonic() < deadline:
        time.sleep(0.005)


@pytest.mark.parametrize("stream_class", [Terminal, NotebookOutput, io.StringIO])
def test_slow_forecast_shows_elapsed_time_except_in_a_log(stream_class, monkeypatch):
    fit = cs.fit(cs.Brownian(1.0, family=cs.Gaussian(1.0)), cs.datasets.nile())
    stream = stream_class()
    is_log = stream_class is io.StringIO
    predict = Predictor.predict

    def predict_slowly(*args):
        wait_for_output(stream, 0.2 if is_log else 30)
        return predict(*args)

    monkeypatch.setattr(Predictor, "predict", predict_slowly)
    monkeypatch.setattr(sys, "stderr", stream)
    fit.forecast(1)
    if is_log:
        assert stream.getvalue() == ""
    else:
        *_, last_line, erased_line, remainder = stream.getvalue().split("\r")
        assert last_line.startswith("Predicting: ")
        assert (erased_line, remainder) == (" " * len(last_line), "")


def test_disabled_block_silences_inner_blocks_and_an_error_releases_the_line(monkeypatch):
    stream = Terminal()
    monkeypatch.setattr(sys, "stderr", stream)
    with (
        _progress.show_elapsed_time("Outer", enabled=False),
        _progress.show_elapsed_time("Inner"),
    ):
        wait_for_output(stream, 0.2)
    assert stream.getvalue() == ""
    with pytest.raises(KeyError), _progress.show_elapsed_time("Failing"):
        raise KeyError
    with _progress.show_elapsed_time("Next"):
        wait_for_output(stream, 30)
    assert "Next: " in stream.getvalue()
