"""State space models whose dynamics are networks. Needs the ``neural`` extra."""

try:
    from .leaf import Neural
    from .network import Network, load
    from .spec import StateSpace
    from .training import train
except ModuleNotFoundError as error:
    raise ImportError(
        f"composable_ssm.neural needs {error.name}. Install it with: "
        'pip install "composable_ssm[neural]" (in a clone: pip install ".[neural]")'
    ) from error

__all__ = ["Network", "Neural", "StateSpace", "load", "train"]
