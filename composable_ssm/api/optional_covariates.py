"""Fitting a model whose covariates are optional."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..data.panel import Panel
from ..model.base import Model
from ..model.optional import split_optional
from ..results.fallback import Fallback


def select_known_candidates(model: Model, y: Any, inputs: Mapping[str, Any]) -> Model:
    """Return the candidates to use if only named columns are known: ``X=`` or ``covariates=``."""
    with_covariates, without_covariates = split_optional(model)
    if without_covariates is None or inputs.get("X") is not None:
        return with_covariates
    named = set(y.covariate_names or ()) if isinstance(y, Panel) else set()
    is_known = all(named >= set(member.source_columns) for member in with_covariates.members)
    return with_covariates if is_known else without_covariates


def attach_fallback(
    result: Any,
    estimate: Callable[..., Any],
    model: Model | None,
    y: Any,
    inputs: Mapping[str, Any],
) -> Any:
    """Return ``result``, which without ``X`` predicts by ``estimate(model, y)``, if given."""
    if model is None:
        return result
    other_inputs = {name: value for name, value in inputs.items() if name != "X"}
    # The fit may run much later, so it gets its own copy of the data.
    arguments = y if isinstance(y, Panel) else copy.deepcopy(y)
    return result.with_fallback(
        Fallback(partial(estimate, model, arguments, **copy.deepcopy(other_inputs)))
    )
