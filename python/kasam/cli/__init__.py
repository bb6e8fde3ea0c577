"""The `kasam` command.

A sub-command is a module of this package, named in `COMMANDS`. Its docstring's first line is
its help, `add_arguments(parser)` declares its options, and `run(args)` returns the exit code.
"""

import argparse
import importlib
import inspect
import sys
from collections.abc import Sequence

import kasam

COMMANDS = [
    "info",
    "check",
    "bench",
    "sweep",
    "reproduce",
]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kasam", description=kasam.__doc__)
    parser.add_argument("--version", action="version", version=f"kasam {kasam.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"kasam.cli.{name}")
        text = inspect.getdoc(module) or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line. Bad values, files and missing extras end in one line, and code 2."""
    args = make_parser().parse_args(argv)
    try:
        return int(args.run(args))
    except (ValueError, OSError, ImportError) as error:
        print(f"kasam {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
