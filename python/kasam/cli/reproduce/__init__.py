"""Run a paper's experiments, and print its tables beside the published values."""

import argparse

from kasam.cli.reproduce import kara, kasam

# Each is a module written as a sub-command is.
PAPERS = {
    "kasam": kasam,
    "kara": kara,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    papers = parser.add_subparsers(title="papers", dest="paper", required=True)
    for name, module in PAPERS.items():
        text = module.__doc__ or ""
        module.add_arguments(papers.add_parser(name, help=text.split("\n")[0], description=text))


def run(args: argparse.Namespace) -> int:
    return int(PAPERS[args.paper].run(args))
