"""Models: trees of leaves."""

import math
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from .durations import DURATION_TYPES, Days
from .families.base import Family, FamilyAlternatives
from .families.gaussian import Gaussian
from .features import Feature, get_source_column
from .parameter_roles import Role
from .parameter_values import Value, is_fixed, iter_items
from .params import Params, ParamsLeaf, State
from .record import validate_choice
from .registry import Saveable
from .tree import Branch, Tree, build_tree_like, deduplicate_names

if TYPE_CHECKING:
    from .leaf import Leaf

DEFAULT_FAMILY = Gaussian()


class Model(Tree["Leaf"], Saveable):
    """A continuous-time state space model: one leaf, or a sum of models.

    Each leaf has its own independent state x, the signal is the sum of ``design(t) · x(t)`` over
    the leaves, and an observation is y(t) ~ family(inverse_link(signal(t))).
    """

    # The `Alternatives` class, which is assigned later because it subclasses this one.
    _alternatives_type: ClassVar[Any]

    def __add__(self, other: Model) -> Model:
        if isinstance(other, Model) and len(self.members) * len(other.members) > 1:
            return self._alternatives_type.from_models(
                a + b for a in self.members for b in other.members
            )
        return super().__add__(other)

    def __or__(self, other: Model) -> Model:
        return (
            self._alternatives_type.from_models([self, other])
            if isinstance(other, Model)
            else NotImplemented
        )

    @property
    def members(self) -> tuple[Model, ...]:
        """The candidate models that ``|`` has joined, or else only the model itself."""
        return (self,)

    def require_single_model(self, purpose: str) -> None:
        """Raise ValueError, naming ``purpose``, if the model has alternatives."""

    def __getstate__(self) -> dict[str, Any]:
        # String hashes differ between processes, so the cached hash is not pickled.
        return {name: value for name, value in self.__dict__.items() if name != "_hash"}

    @cached_property
    def _hash(self) -> int:
        return hash(self._compute_leaf_keys())

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The leaves' names, with repeats numbered from left to right."""
        return deduplicate_names(leaf.base_name for leaf in self.leaves)

    @property
    def family(self) -> Family:
        """The effective family: the leftmost explicit one, or else `Gaussian`."""
        return self.leaves[self._family_leaf_index].explicit_family or DEFAULT_FAMILY

    @cached_property
    def _family_leaf_index(self) -> int:
        return next((i for i, leaf in enumerate(self.leaves) if leaf.explicit_family), 0)

    @property
    def overridden_families(self) -> tuple[Family, ...]:
        """The explicit families other than the effective one."""
        return tuple(leaf.explicit_family for leaf in self.leaves if leaf.explicit_family)[1:]

    def with_family(self, family: Family) -> Model:
        """Return the model with ``family`` as its effective family."""
        if isinstance(family, FamilyAlternatives):
            return self._alternatives_type.from_models(map(self.with_family, family.members))
        leaves = list(self.leaves)
        leaves[self._family_leaf_index] = leaves[self._family_leaf_index]._replace(family=family)
        return build_tree_like(self, leaves)

    @property
    def parameter_owners(self) -> dict[str, Leaf | Family]:
        """The leaves and the family, keyed by the prefix of their parameters' names."""
        return {**dict(zip(self.names, self.leaves, strict=True)), "observation": self.family}

    @cached_property
    def _parameters(self) -> dict[str, tuple[Value, Role]]:
        return {
            f"{name}.{field}": (value, owner.roles[field])
            for name, owner in self.parameter_owners.items()
            for field, value in owner.values.items()
        }

    @property
    def parameters(self) -> Params:
        """Every parameter as a tree: its value, its prior, or ``None`` if it is omitted."""
        leaves = (
            ParamsLeaf(
                leaf.base_name,
                leaf.values,
                self.family.values if i == self._family_leaf_index else {},
            )
            for i, leaf in enumerate(self.leaves)
        )
        return build_tree_like(self, leaves)

    @cached_property
    def unbound(self) -> tuple[str, ...]:
        """The names of the parameters that have no fixed value.

        Omitted initial values of level leaves after the first on an output count as fixed at zero.
        """
        level_leaves = [
            (name, leaf.on_output)
            for name, leaf in zip(self.names, self.leaves, strict=True)
            if leaf.carries_level
        ]
        secondary_names = [
            name
            for i, (name, output) in enumerate(level_leaves)
            if output in [earlier_output for _, earlier_output in level_leaves[:i]]
        ]
        zero_default_names = {
            f"{name}.{field}"
            for name in secondary_names
            for field in ("initial_mean", "initial_sd")
        }
        return tuple(
            name
            for name, (value, _) in self._parameters.items()
            if not is_fixed(value) and not (value is None and name in zero_default_names)
        )

    @property
    def is_bound(self) -> bool:
        """Whether every parameter has a fixed value, so that nothing depends on the data."""
        return not self.unbound

    def require_bound(self, purpose: str, *, require_initial: bool = True) -> None:
        """Raise ValueError, naming ``purpose``, if a parameter has no fixed value.

        If ``require_initial`` is false, omitted initial values are allowed.
        """
        missing = [
            name
            for name in self.unbound
            if require_initial
            or self._parameters[name][0] is not None
            or not self._parameters[name][1].is_initial
        ]
        if missing:
            raise ValueError(
                f"{purpose} needs a bound model, but there is no value for {', '.join(missing)}. "
                f"Give values, as in model({{{missing[0]!r}: ...}}), or use cs.fit(model, y).model."
            )

    def __call__(self, params: Params | Mapping[str, Value]) -> Model:
        """Bind parameter values, from a `Params` tree by leaf order or from a mapping by name."""
        if isinstance(params, Params):
            return self._bind_tree(params)
        owners = self.parameter_owners
        valid_names = [f"{name}.{field}" for name, owner in owners.items() for field in owner.roles]
        validate_choice(params.keys(), valid_names, "The model has no parameter")
        values_by_owner: dict[str, dict[str, Value]] = {name: {} for name in owners}
        for full_name, value in params.items():
            name, _, field = full_name.partition(".")
            values_by_owner[name][field] = value
        leaves = (
            leaf.bind(values_by_owner[leaf_name])
            for leaf_name, leaf in zip(self.names, self.leaves, strict=True)
        )
        bound_model: Model = build_tree_like(self, leaves)
        observation = values_by_owner["observation"]
        return (
            bound_model.with_family(self.family.bind(observation)) if observation else bound_model
        )

    def _bind_tree(self, params: Params) -> Model:
        self._check_leaf_count(params, "parameter")
        leaves = []
        unassigned_values = None
        for leaf, leaf_params in zip(self.leaves, params.leaves, strict=True):
            bound_leaf = leaf.bind(leaf_params.fields)
            if leaf_params.observation and not leaf.explicit_family:
                unassigned_values = unassigned_values or leaf_params.observation
            if leaf_params.observation and (leaf.explicit_family or type(self.family) is Gaussian):
                bound_leaf = bound_leaf._replace(family=leaf.family.bind(leaf_params.observation))
            leaves.append(bound_leaf)
        model: Model = build_tree_like(self, leaves)
        # Observation values given for a leaf with no explicit family fill in the effective family.
        family_values = model.family.values
        missing = {
            name: value
            for name, value in (unassigned_values or {}).items()
            if not is_fixed(family_values.get(name))
        }
        return model.with_family(model.family.bind(missing)) if missing else model

    def _check_leaf_count(self, other: Tree[Any], kind: str) -> None:
        if len(other.leaves) != len(self.leaves):
            raise ValueError(
                f"The model has {len(self.leaves)} leaves but the {kind} tree has "
                f"{len(other.leaves)}. Give one for each of: {', '.join(self.names)}."
            )

    def fill_initial_values(self) -> Model:
        """Set the omitted initial values of level leaves after the first to zero."""
        zeros = {
            name: 0.0
            for name, (value, _) in self._parameters.items()
            if value is None and name not in self.unbound
        }
        return self(zeros) if zeros else self

    def _get_bound_leaves(self) -> tuple[Leaf, ...]:
        if any(not name.startswith("observation.") for name in self.unbound):
            self.require_bound("Running a model")
        return self.fill_initial_values().leaves

    @cached_property
    def output_count(self) -> int:
        """The number of outputs, which exceeds one only with a `CustomSystem`."""
        return max(leaf.signal_count for leaf in self.leaves)

    @cached_property
    def named_outputs(self) -> tuple[Hashable, ...] | None:
        """The names of the outputs, or None if they have not been set."""
        return next(filter(None, (leaf.signal_names for leaf in self.leaves)), None)

    @cached_property
    def columns_read(self) -> tuple[Hashable, ...]:
        """The columns of ``X`` and the features that some leaf reads."""
        return tuple(dict.fromkeys(column for leaf in self.leaves for column in leaf.covariates))

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The features among `columns_read`."""
        return tuple(column for column in self.columns_read if isinstance(column, Feature))

    @cached_property
    def source_columns(self) -> tuple[Hashable, ...]:
        """The columns of ``X`` that some leaf reads, directly or through a feature."""
        return tuple(dict.fromkeys(map(get_source_column, self.columns_read)))

    @cached_property
    def input_columns(self) -> tuple[Hashable, ...]:
        """The columns of ``X`` that are inputs of a `CustomSystem`, under a zero-order hold."""
        return tuple(column for leaf in self.leaves for column in leaf.held_inputs)

    @cached_property
    def column_levels(self) -> dict[Hashable, tuple[Hashable, ...]]:
        """The levels of each categorical column of ``X``."""
        return dict(pair for leaf in self.leaves for pair in leaf.categorical_columns.items())

    @cached_property
    def has_system(self) -> bool:
        """Whether some leaf is a `CustomSystem`."""
        return any(leaf.is_system for leaf in self.leaves)

    @cached_property
    def has_noise_multipliers(self) -> bool:
        """Whether a `Jumps` or `Volatility` leaf scales some noise differently in each row."""
        return any(leaf.scales_noise for leaf in self.leaves)

    @cached_property
    def has_jumps(self) -> bool:
        """Whether some leaf is `Jumps`."""
        return any(leaf.scales_noise and leaf.state_labels for leaf in self.leaves)

    def replace_leaves(self, leaves: Iterable[Model]) -> Model:
        """Return a model with the same tree structure and the new ``leaves``."""
        return build_tree_like(self, leaves)

    @cached_property
    def needs_local_time(self) -> bool:
        """Whether some leaf depends on the time of day or year."""
        return any(leaf.uses_local_time for leaf in self.leaves)

    @cached_property
    def durations(self) -> list[tuple[str, float]]:
        """The (name, value) of every fixed, finite duration in the model."""
        return [
            (f"{name}.{field}", item)
            for name, leaf in zip(self.names, self.leaves, strict=True)
            for field, value in leaf.get_durations().items()
            for item in iter_items(value)
            if isinstance(item, float) and math.isfinite(item)
        ]

    @cached_property
    def is_linear(self) -> bool:
        """Whether every leaf is linear."""
        return all(leaf.is_linear for leaf in self.leaves)

    def initial_state(self, rng: np.random.Generator) -> State:
        """Draw the state at the first time."""
        return build_tree_like(
            self, (leaf.sample_initial_state(rng) for leaf in self._get_bound_leaves())
        )

    def step(self, state: State, dt: Any, rng: np.random.Generator) -> State:
        """Draw the state ``dt`` later, with any inputs at zero. A duration counts in days."""
        self._check_leaf_count(state, "state")
        time_step = float(Days(dt) if isinstance(dt, DURATION_TYPES) else dt)
        if not 0 <= time_step < np.inf:
            raise ValueError(f"dt must be finite and at least 0, not {dt!r}.")
        pairs = zip(self._get_bound_leaves(), state.leaves, strict=True)
        return build_tree_like(
            self,
            (
                leaf.sample_next_state(leaf_state.value, time_step, rng)
                for leaf, leaf_state in pairs
            ),
        )

    def signal(self, state: State, t: Any, X: Mapping[Any, float] | None = None) -> Any:
        """Return each output's signal at time ``t``, where the covariates are ``X``."""
        self._check_leaf_count(state, "state")
        if isinstance(t, pd.Timedelta):
            t = Days(t)
        elif not isinstance(t, int | float | np.number):
            t = (pd.Timestamp(t).tz_localize(None) - pd.Timestamp(0)) / pd.Timedelta(days=1)
        columns = {}
        for name, value in ({} if X is None else X).items():
            if levels := self.column_levels.get(name):
                validate_choice([value], levels, f"X[{name!r}] has no level")
                value = levels.index(value)
            columns[name] = np.array([value], float)
        for feature in self.features:  # one with memory must be passed by itself, as a key of X
            if feature.is_pointwise and get_source_column(feature) in columns:
                for stage in feature.stages:
                    columns[stage] = stage.evaluate(np.array([t], float), columns[stage.column])
        total = np.zeros(self.output_count)
        for leaf, leaf_state in zip(self._get_bound_leaves(), state.leaves, strict=True):
            validate_choice(leaf.covariates, columns, "X has no column")
            total[slice(None) if leaf.on_output is None else leaf.on_output] += leaf.compute_signal(
                leaf_state.value, float(t), columns
            )
        return total if len(total) > 1 else float(total[0])


class Sum(Branch["Leaf"], Model):
    """The sum of two models."""

    def __repr__(self) -> str:
        text = super().__repr__()
        if self.overridden_families:
            text += (
                f"  # {self.family!r} overrides {', '.join(map(repr, self.overridden_families))}"
            )
        return text


Model._branch_type = Sum
