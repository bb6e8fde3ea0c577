"""Compare every back end that runs here with the reference; exit with 1 if one disagrees."""

import argparse
import dataclasses

import torch
from tqdm import tqdm

from kasam import environment
from kasam.accuracy import CHECKS, Check
from kasam.bench.cases import dtype_name
from kasam.cli import options
from kasam.table import format_table
from kasam_ops.backends import BACKENDS, PREFERRED, cpu, why_unavailable
from kasam_ops.grid import bounds_dtype

_KERNELS = [name for name in BACKENDS if name != "reference"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=options.device, help="default: the CPU, then any GPU")
    parser.add_argument(
        "--backend", choices=_KERNELS, help="this one alone; it must be able to run"
    )
    parser.add_argument(
        "--dtype", choices=options.DTYPE_NAMES, help="run every check in this dtype"
    )


def run(args: argparse.Namespace) -> int:
    devices = [args.device] if args.device else environment.devices()
    if args.backend:
        reasons = {device: why_unavailable(args.backend, device) for device in devices}
        if all(reasons.values()):
            device = devices[0 if args.backend == "cpu" else -1]
            raise ValueError(f"{args.backend!r} cannot run on {device}: {reasons[device]}")
        devices = [device for device in devices if reasons[device] is None]
    failures = []
    for device in devices:
        backends = [args.backend] if args.backend else _available(device)
        failures += _check_device(device, backends, _checks(device, args.dtype))
    print("\n".join(failures) or "Every back end that was checked agrees with the reference.")
    return 1 if failures else 0


def _available(device: torch.device) -> list[str]:
    """The back ends for this kind of device that can run; prints why the others cannot."""
    backends = []
    for name in (*PREFERRED.get(device.type, ()), "torch"):
        if reason := why_unavailable(name, device):
            print(f"The {name!r} back end is not checked: {reason}\n")
        else:
            backends.append(name)
    return backends


def _checks(device: torch.device, dtype: str | None) -> list[Check]:
    if dtype is None:
        widest = bounds_dtype(device).itemsize
        return [check for check in CHECKS if check.dtype.itemsize <= widest]
    changed = (dataclasses.replace(check, dtype=options.DTYPE_NAMES[dtype]) for check in CHECKS)
    return list(dict.fromkeys(changed))


def _check_device(device: torch.device, backends: list[str], checks: list[Check]) -> list[str]:
    """Prints the table for one device, and returns a line for each failure."""
    columns = {
        f"{backend} {build}".strip(): (backend, build)
        for backend in backends
        for build in (cpu.instruction_sets() if backend == "cpu" else [""])
    }
    rows, failures = [["check", "dtype", "limit", *columns]], []
    for check in tqdm(checks, desc=f"checking on {device}", leave=False, disable=None):
        expected, dtype = check.expected(), dtype_name(check.dtype)
        rows.append([check.name, dtype, f"{check.tolerance:.1e}"])
        for title, (backend, build) in columns.items():
            try:
                error = _error(check, backend, build, device, expected)
                cell, problem = f"{error:.1e}", f"relative error {error:.1e}"
            except Exception as crash:  # one broken kernel must not hide the other results
                error, cell, problem = float("nan"), "raised", f"{type(crash).__name__}: {crash}"
            if not error <= check.tolerance:
                cell = f"FAILED {cell}"
                failures.append(f"FAILED {title} on {device}, {check.name} in {dtype}: {problem}")
            rows[-1].append(cell)
    print(f"The largest relative error in values and gradients on {device}:\n")
    print(format_table(rows, "<<" + ">" * (1 + len(columns))), end="\n\n")
    return failures


def _error(
    check: Check, backend: str, build: str, device: torch.device, expected: list[torch.Tensor]
) -> float:
    usual = cpu.instruction_set()
    if not (build and usual):
        return check.error(backend, device, expected)
    cpu.set_instruction_set(build)
    try:
        return check.error(backend, device, expected)
    finally:
        cpu.set_instruction_set(usual)
