"""This machine's GPUs, and which of them each local worker takes."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from dataclasses import dataclass

_PROBE = "from cupy.cuda import runtime; print(runtime.is_hip, runtime.getDeviceCount())"
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Gpus:
    #: The environment variable that selects devices, and its entry for each of them.
    variable: str = "CUDA_VISIBLE_DEVICES"
    devices: tuple[str, ...] = ()

    def environment(self, worker: int) -> dict[str, str]:
        """Return variables that put the worker's GPU first, and keep the rest for peer access."""
        if not self.devices:
            return {}
        own = worker % len(self.devices)
        return {self.variable: ",".join(self.devices[own:] + self.devices[:own])}


def find_gpus() -> Gpus:
    """List the GPUs from a subprocess, so that the client loads no GPU library."""
    if importlib.util.find_spec("cupy") is None:
        return Gpus()
    try:
        answer = subprocess.check_output(
            [sys.executable, "-c", _PROBE], stderr=subprocess.DEVNULL, timeout=_PROBE_SECONDS
        )
    except subprocess.SubprocessError:
        # If a GPU is there but unusable, init finds out why and says so.
        return Gpus()
    is_hip, count = answer.split()[-2:]
    variable = "HIP_VISIBLE_DEVICES" if is_hip == b"True" else "CUDA_VISIBLE_DEVICES"
    # HIP obeys CUDA's variable where its own is not set.
    chosen = os.environ.get(variable) or os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = chosen.split(",") if chosen else range(int(count))
    return Gpus(variable, tuple(str(device).strip() for device in devices)[: int(count)])
