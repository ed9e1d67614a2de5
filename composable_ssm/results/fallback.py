"""The result without optional covariates, which predicts when their values are not passed."""

import threading
from collections.abc import Callable, Hashable
from functools import partial, wraps
from typing import Any, NamedTuple, cast

_LOCK = threading.RLock()


class Fallback:
    """A result that is computed when it is first needed, since many programs always pass ``X``."""

    def __init__(self, compute: Callable[[], Any] | None = None, result: Any = None) -> None:
        self._compute = compute
        self._result = result

    def get_result(self) -> Any:
        """Return the result, computing it on the first call."""
        with _LOCK:
            if self._compute is not None:
                self._result = self._compute()
                self._compute = None
            return self._result

    def select_series(self, key: Hashable) -> Fallback:
        """Return the fallback of one series of a panel."""
        return Fallback(partial(self._get_series, key))

    def _get_series(self, key: Hashable) -> Any:
        return self.get_result()[key]


class ResultPair(NamedTuple):
    """The saved form of a result with optional covariates."""

    with_covariates: Any
    without_covariates: Any


def fall_back_without_X[Function: Callable[..., Any]](method: Function) -> Function:
    """Decorate ``method`` to run on the result's ``_fallback``, if it has one and gets no ``X``."""

    @wraps(method)
    def call_with_fallback(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._fallback is None or kwargs.get("X") is not None:
            return method(self, *args, **kwargs)
        return getattr(self._fallback.get_result(), method.__name__)(*args, **kwargs)

    return cast(Function, call_with_fallback)
