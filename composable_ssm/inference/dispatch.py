"""Multiple dispatch from a method and a model to an engine."""

from typing import ClassVar

from multipledispatch import Dispatcher

from ..model.base import Model
from ..model.families.gaussian import OverIntervals
from .approximate.engines import CorrectedEngine, LaplaceEngine
from .engines import Engine
from .kalman.engines import IntervalEngine, KalmanEngine
from .nonlinear.engines import HorizonEngine, LinearizingEngine, NonlinearParticleEngine
from .options import Extended, Kalman, Laplace, Method, MovingHorizon, Particle, Unscented
from .particle.engines import ParticleEngine
from .switching.engines import GaussianSumEngine, SwitchingParticleEngine


class Automatic(Method):
    """The dispatch type of ``method=None``."""


class AnyDynamics:
    """Dynamics of any kind."""

    description: ClassVar[str]


class LinearDynamics(AnyDynamics):
    """Linear Gaussian dynamics."""

    description = "linear"


class ConditionallyLinear(AnyDynamics):
    """Dynamics that are linear and Gaussian conditional on each row's noise multipliers."""

    description = "linear but for Jumps or Volatility"


class NonlinearDynamics(AnyDynamics):
    """Dynamics with a nonlinear leaf."""

    description = "nonlinear"


class AnyFamily:
    """Observations from any family."""


class ExactFamily(AnyFamily):
    """Observations that are Gaussian about the signal, possibly after a transformation."""


class IntegratedFamily:
    """Gaussian observations of the signal's integral, which non-Gaussian methods do not support."""


dispatcher = Dispatcher("engine")
_AUTOMATIC = Automatic()


@dispatcher.register(Automatic, LinearDynamics, ExactFamily)
@dispatcher.register(Kalman, LinearDynamics, ExactFamily)
@dispatcher.register(Laplace, LinearDynamics, ExactFamily)
@dispatcher.register(Extended, LinearDynamics, ExactFamily)
@dispatcher.register(Unscented, LinearDynamics, ExactFamily)
def _create_kalman_engine(method: Method, dynamics: LinearDynamics, family: ExactFamily) -> Engine:
    return KalmanEngine()


@dispatcher.register(Automatic, LinearDynamics, IntegratedFamily)
@dispatcher.register(Kalman, LinearDynamics, IntegratedFamily)
def _create_interval_engine(
    method: Method, dynamics: LinearDynamics, family: IntegratedFamily
) -> Engine:
    return IntervalEngine()


@dispatcher.register(Automatic, LinearDynamics, AnyFamily)
def _create_corrected_engine(
    method: Automatic, dynamics: LinearDynamics, family: AnyFamily
) -> Engine:
    return CorrectedEngine()


@dispatcher.register(Laplace, LinearDynamics, AnyFamily)
def _create_laplace_engine(method: Laplace, dynamics: LinearDynamics, family: AnyFamily) -> Engine:
    return LaplaceEngine()


@dispatcher.register(Particle, LinearDynamics, AnyFamily)
def _create_particle_engine(
    method: Particle, dynamics: LinearDynamics, family: AnyFamily
) -> Engine:
    return ParticleEngine(method, dispatcher(_AUTOMATIC, dynamics, family))


@dispatcher.register(Automatic, NonlinearDynamics, AnyFamily)
@dispatcher.register(Unscented, NonlinearDynamics, AnyFamily)
def _create_unscented_engine(
    method: Method, dynamics: NonlinearDynamics, family: AnyFamily
) -> Engine:
    return LinearizingEngine("Unscented()", unscented=True)


@dispatcher.register(Extended, NonlinearDynamics, AnyFamily)
def _create_extended_engine(
    method: Extended, dynamics: NonlinearDynamics, family: AnyFamily
) -> Engine:
    return LinearizingEngine("Extended()", unscented=False)


@dispatcher.register(Particle, NonlinearDynamics, AnyFamily)
def _create_nonlinear_particle_engine(
    method: Particle, dynamics: NonlinearDynamics, family: AnyFamily
) -> Engine:
    return NonlinearParticleEngine(method)


@dispatcher.register(Automatic, ConditionallyLinear, AnyFamily)
@dispatcher.register(Laplace, ConditionallyLinear, AnyFamily)
@dispatcher.register(Particle, ConditionallyLinear, AnyFamily)
def _create_switching_engine(
    method: Method, dynamics: ConditionallyLinear, family: AnyFamily
) -> Engine:
    conditional_engine = dispatcher(
        Laplace() if isinstance(method, Laplace) else _AUTOMATIC, LinearDynamics(), family
    )
    if isinstance(method, Particle):
        return SwitchingParticleEngine(method, conditional_engine)
    return GaussianSumEngine(conditional_engine, exact_sampling=not isinstance(method, Laplace))


@dispatcher.register(MovingHorizon, LinearDynamics, ExactFamily)
@dispatcher.register(MovingHorizon, NonlinearDynamics, ExactFamily)
def _create_horizon_engine(
    method: MovingHorizon, dynamics: AnyDynamics, family: ExactFamily
) -> Engine:
    return HorizonEngine(method, dispatcher(Extended(), dynamics, family))


def select_engine(method: Method | None, model: Model, *, censored: bool = False) -> Engine:
    """Return the engine for ``method`` and ``model``, or raise ValueError listing valid methods."""
    dynamics = (
        NonlinearDynamics
        if not model.is_linear
        else ConditionallyLinear
        if model.has_noise_multipliers
        else LinearDynamics
    )
    exact_type: type = IntegratedFamily if isinstance(model.family, OverIntervals) else ExactFamily
    model_types = (
        dynamics,
        exact_type if model.family.is_kalman_exact and not censored else AnyFamily,
    )
    requested = _AUTOMATIC if method is None else method
    create_engine = dispatcher.dispatch(type(requested), *model_types)
    if create_engine is None:
        public_methods = (cls for cls in Method.__subclasses__() if cls is not Automatic)
        valid_methods = ", ".join(
            f"cs.{cls.__name__}()"
            for cls in public_methods
            if dispatcher.dispatch(cls, *model_types)
        )
        raise ValueError(
            f"method={method!r} is not valid for this model, which is "
            f"{dynamics.description}, with the family {model.family!r}"
            f"{' and censored observations' if censored else ''}. "
            f"Leave method out, or use one of: {valid_methods}."
        )
    return create_engine(requested, *(cls() for cls in model_types))
