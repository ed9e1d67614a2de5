import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import composable_ssm as cs
from composable_ssm import testing

# These each fit several models, so they take half of the profile's examples.
half_examples = settings(max_examples=settings().max_examples // 2)
bound_processes = st.sampled_from(testing.PROCESSES).flatmap(
    lambda process: testing.parameters(process).map(process)
)
gaussian_cases = testing.cases(among=[cs.Gaussian(), cs.LogNormal()], scales=False)


@half_examples
@given(
    testing.alternatives(),
    testing.models(max_leaves=2),
    testing.models(max_leaves=1),
    testing.times(4, 9),
)
def test_alternatives_satisfy_algebraic_identities(a, b, c, at):
    testing.check_alternatives(a, b, c, at)
    testing.check_repr((a | b) + c)


@given(bound_processes, bound_processes, testing.times())
def test_process_distributes(a, b, at):
    testing.check_process_sum(*(process._replace(family=None) for process in (a, b)), at)


@given(gaussian_cases)
def test_exact_invariance(case):
    testing.check_invariance(case)


@half_examples
@pytest.mark.parametrize("method", [None, cs.Laplace()])
@given(case=testing.cases(scales=False))
def test_invariance_in_any_family(case, method):
    # Sites converge only to a tolerance, and skewed posteriors use importance sampling.
    testing.check_invariance(case, method, 0.1 if method is None else 1e-3)


@half_examples
@given(testing.systems(), testing.times(6, 12), testing.families([cs.Gaussian()]))
def test_linear_systems_satisfy_invariance_and_round_trips(system, at, family):
    model = system.with_family(family)
    case = testing.Case(model, cs.simulate(model, at, seed=0)["y"], {})
    testing.check_invariance(case)
    testing.check_saving(case)
    testing.check_repr(model)


@half_examples
@given(testing.models(max_leaves=2, bound=False), testing.times(12, 25), st.data())
def test_fit_is_equivariant_to_units(model, at, data):
    truth = model(data.draw(testing.parameters(model)))
    testing.check_units(model, cs.simulate(truth, at, seed=0)["y"])


@pytest.mark.parametrize("method", [None, cs.Laplace(), cs.Particle(100)])
@half_examples
@given(case=testing.cases())
def test_components_sum_and_files_and_repr_round_trip(case, method):
    testing.check_components(case, method)
    testing.check_saving(case, method)
    testing.check_repr(case.model)


@half_examples
@given(testing.panels())
def test_series_sum_to_group_totals(drawn):
    testing.check_totals(*drawn)


@half_examples
@given(testing.models())
def test_short_periods_sum_to_long_periods(model):
    testing.check_periods(model)


TestStreams = testing.StreamMachine.TestCase
TestStreams.settings = settings(half_examples, stateful_step_count=8)


def test_check_units_rejects_a_unit_dependent_process():
    class Offset(cs.Brownian):
        def transition(self, gaps):
            return super().transition(gaps)._replace(offset=[1.0 + 0 * gaps])

    y = cs.simulate(cs.Brownian(1.0, 0, 0, 1, family=cs.Gaussian(1.0)), np.arange(20.0), seed=0)[
        "y"
    ]
    with pytest.raises(AssertionError, match="depends on its units"):
        testing.check_units(Offset(), y)
