"""Show the versions, the hardware, and each back end or why it is missing."""

import argparse

import torch

from kasam import environment
from kasam.table import format_table
from kasam_ops.backends import BACKENDS, cpu, why_unavailable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(args: argparse.Namespace) -> int:
    devices = environment.devices()
    facts = environment.versions() | environment.hardware(devices[-1])
    facts["instruction_sets_available"] = ", ".join(cpu.instruction_sets())
    print(
        format_table([(key.replace("_", " "), str(each or "none")) for key, each in facts.items()])
    )
    rows = [("back end", "status")] + [(name, _status(name, devices)) for name in BACKENDS]
    print(f"\n{format_table(rows)}")
    return 0


def _status(backend: str, devices: list[torch.device]) -> str:
    if backend in ("triton", "cuda") and not torch.cuda.is_available():
        found = "finds no CUDA device" if torch.backends.cuda.is_built() else "has no CUDA support"
        return f"missing: this torch {found}"
    reasons = {device: why_unavailable(backend, device) for device in devices}
    working = [str(device) for device, reason in reasons.items() if reason is None]
    if working:
        return f"available on {', '.join(working)}"
    return f"missing: {reasons[devices[0 if backend == 'cpu' else -1]]}"
