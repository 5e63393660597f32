"""Everything in which NCCL and RCCL differ."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any


class Fp8Family(Enum):
    """The types that the library's codes 10 and 11 stand for."""

    OCP = ("float8_e4m3fn", "float8_e5m2")
    FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")


@dataclass(frozen=True)
class Fp8Support:
    """A library's fp8 arithmetic. If ``family`` is None, all fp8 types are widened to float32."""

    family: Fp8Family | None = None
    faulty_ops: frozenset[str] = frozenset()
    #: Whether the family depends on how the library was built, so that a trial must detect it.
    needs_probe: bool = False


@dataclass(frozen=True)
class Vendor:
    """How to find one vendor's library, and what it supports."""

    name: str
    maker: str
    is_hip: bool
    sonames: tuple[str, ...]
    #: Where to look: folders under site-packages, variables that name a root, and fixed roots.
    wheel_folders: tuple[str, ...]
    root_variables: tuple[str, ...]
    system_roots: tuple[str, ...]
    #: Symbols that only this vendor's library exports.
    own_symbols: tuple[str, ...]
    #: How to install the library, for error messages.
    advice: str
    #: The name of the configuration file in ``/etc``. In the home folder it has a leading dot.
    conf_name: str
    #: The name of UCX's modules for this maker's memory.
    ucx_module: str
    #: The first version of the library that has fp8.
    fp8_since: int
    #: The fp8 support, by prefix of the GPU architecture's name.
    fp8: Mapping[str, Fp8Support]

    def architecture(self, properties: Mapping[str, Any]) -> str:
        if self.is_hip:
            name = properties["gcnArchName"]
            return str(name.decode() if isinstance(name, bytes) else name).partition(":")[0]
        return f"sm{properties['major']}.{properties['minor']}"

    def fp8_support(self, version: int, architectures: Collection[str]) -> Fp8Support:
        """Return the fp8 support that all of these GPUs have in common."""
        kinds = {
            next((kind for prefix, kind in self.fp8.items() if name.startswith(prefix)), _NONE)
            for name in architectures
        }
        return kinds.pop() if len(kinds) == 1 and version >= self.fp8_since else _NONE


_NONE = Fp8Support()
_OCP = Fp8Support(Fp8Family.OCP)

VENDORS = {
    "nccl": Vendor(
        name="NCCL",
        maker="NVIDIA",
        is_hip=False,
        sonames=("libnccl.so.2", "libnccl.so"),
        wheel_folders=("nvidia/nccl/lib",),
        root_variables=("CONDA_PREFIX", "NCCL_HOME", "CUDA_HOME", "CUDA_PATH"),
        system_roots=("/usr/local/cuda",),
        own_symbols=(),
        advice="install ccl-session[cuda13] or [cuda12]",
        conf_name="nccl.conf",
        ucx_module="cuda",
        fp8_since=22403,
        fp8={f"sm{major}.": _OCP for major in range(9, 13)},
    ),
    "rccl": Vendor(
        name="RCCL",
        maker="AMD",
        is_hip=True,
        sonames=("librccl.so.1", "librccl.so"),
        wheel_folders=("_rocm_sdk_libraries*/lib",),
        root_variables=("CONDA_PREFIX", "ROCM_PATH", "ROCM_HOME"),
        system_roots=("/opt/rocm",),
        own_symbols=("ncclAllToAllv", "ncclAlltoAllv"),
        advice="install ROCm with RCCL, and ccl-session[rocm]",
        conf_name="rccl.conf",
        ucx_module="rocm",
        fp8_since=22005,
        fp8={
            "gfx90a": Fp8Support(needs_probe=True),
            # RCCL's fp8 addition is wrong there for unaligned and leftover elements.
            "gfx942": Fp8Support(Fp8Family.FNUZ, frozenset({"sum", "premul_sum"})),
            "gfx950": _OCP,
            # Older RCCL computes FNUZ in software there.
            "gfx120": Fp8Support(needs_probe=True),
            "gfx1250": _OCP,
        },
    ),
}
