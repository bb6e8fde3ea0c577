"""Starts processes that import what the tests import."""

import os
import subprocess
import sys

import torch.distributed as dist


def child_environment():
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def torchrun(*arguments):
    """Runs two processes on loopback, and returns what they printed."""
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    return subprocess.check_output(
        [*command, *arguments], env=child_environment(), text=True, timeout=600
    )


def leave_group():
    """Ends a rank. A gloo thread that frees a tensor while Python shuts down would abort it."""
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)
