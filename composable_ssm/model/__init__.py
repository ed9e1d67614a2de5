"""The declarative model: trees of components, families and parameters."""

# Importing it defines ``|`` and sums of alternatives for every model.
from . import alternatives  # noqa: F401
