"""The command line: ``python -m composable_ssm compile``."""

import argparse

from .api.precompile import compile_kernels


def main() -> None:
    """Parse the arguments and run the command."""
    parser = argparse.ArgumentParser(prog="python -m composable_ssm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("compile", help="fill the cache of compiled code, on all cores")
    parser.parse_args()
    compile_kernels()


if __name__ == "__main__":
    main()
