"""The predictors of a panel's series, from any kind of filter bank."""

from ..inference.predictive.predictor import Predictor
from .averaged_filter_bank import AveragedFilterBank
from .filter_banks import IndependentFilterBank
from .outlier_gate import FilterBank
from .panel_filter import JointFilterBank


def create_series_predictors(bank: FilterBank, series_count: int, unit: float) -> list[Predictor]:
    """Return each series' predictor for times from the last timestamp of ``bank`` on."""
    if isinstance(bank, JointFilterBank):
        predictors = [Predictor([bank.create_posterior(series)]) for series in range(series_count)]
    elif isinstance(bank, AveragedFilterBank):
        predictors = [bank.create_predictor(series) for series in range(series_count)]
    else:
        assert isinstance(bank, IndependentFilterBank)
        predictors = [filters.build_predictor(unit) for filters in bank.series]
    return predictors
