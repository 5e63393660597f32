"""A session's settings: from arguments or ``dask.config``, checked before anything starts."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from importlib.resources import files
from typing import Any

import dask
import yaml
from dask.utils import parse_timedelta

from ccl_session.backends import BACKENDS
from ccl_session.session.mesh import Mesh, grid_of, parse_mesh

_DEFAULTS = yaml.safe_load(files(__package__).joinpath("ccl-session.yaml").read_text("utf-8"))
dask.config.update_defaults(_DEFAULTS)

_CHOICES = {"backend": ("auto", *BACKENDS), "nccl_root_location": ("worker", "scheduler", "client")}
_LEAST = {
    "prows": 1,
    "pcols": 1,
    "n_workers": 1,
    "min_workers": 1,
    "retries": 0,
    "streams_per_handle": 0,
}


def parse_seconds(name: str, value: Any) -> float:
    """Return the seconds in a number, or in one of Dask's spellings such as "10 minutes"."""
    try:
        seconds = float(value if isinstance(value, numbers.Real) else parse_timedelta(value))
    except (TypeError, ValueError, KeyError, IndexError):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}") from None
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name}={value!r} must be more than 0 seconds, and finite")
    return seconds


def parse_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < _LEAST[name]:
        raise ValueError(f"{name}={value} must be at least {_LEAST[name]}")
    return int(value)


def _checked(name: str, value: Any) -> Any:
    if name in _CHOICES:
        if not isinstance(value, str) or value.lower() not in _CHOICES[name]:
            raise ValueError(f"{name}={value!r} must be one of {', '.join(_CHOICES[name])}")
        return value.lower()
    if name == "mesh":
        return parse_mesh(value)
    if name.endswith("timeout"):
        return parse_seconds(name, value)
    if value is None and name in (
        "prows",
        "pcols",
        "n_workers",
        "min_workers",
        "interface",
        "library",
    ):
        return None
    if name in _LEAST:
        return parse_count(name, value)
    if name in ("interface", "library"):
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {value!r}")
        return value
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


@dataclass(frozen=True)
class Settings:
    """The checked values of the keys under ``ccl-session``. docs/settings.md explains each."""

    backend: str
    prows: int | None
    pcols: int | None
    mesh: Mesh | None
    n_workers: int | None
    min_workers: int | None
    retries: int
    comms_p2p: bool
    nccl_root_location: str
    timeout: float
    init_timeout: float
    check: bool
    share_gpu: bool
    interface: str | None
    verbose: bool
    streams_per_handle: int
    shared_memory: bool
    blocking_collectives: bool
    library: str | None

    @classmethod
    def resolve(cls, **given: Any) -> Settings:
        """Check the given settings, and take those that are None from ``dask.config``."""
        values = {
            field.name: _checked(
                field.name,
                dask.config.get(f"ccl-session.{field.name}", override_with=given.get(field.name)),
            )
            for field in fields(cls)
        }
        settings = cls(**values)
        if settings.mesh is not None:
            for name, size in zip(("prows", "pcols"), grid_of(settings.mesh), strict=True):
                if values[name] not in (None, size):
                    raise ValueError(
                        f"mesh={dict(settings.mesh)} implies {name}={size}, not {values[name]}; "
                        f"leave {name} out"
                    )
        if settings.n_workers is not None:
            settings.grid(settings.n_workers)
            if (settings.min_workers or 0) > settings.n_workers:
                raise ValueError(
                    f"min_workers={settings.min_workers} is more than "
                    f"n_workers={settings.n_workers}"
                )
        return settings

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Settings:
        """Restore pickled settings. Those that were added since then get their defaults."""
        defaults = {key.replace("-", "_"): value for key, value in _DEFAULTS["ccl-session"].items()}
        values = defaults | dict(stored)
        return cls(
            **{field.name: _checked(field.name, values[field.name]) for field in fields(cls)}
        )

    def advice_after_loss(self, survivors: int) -> str:
        """Say how a session with these settings can go on."""
        if not survivors or not self.fits(survivors):
            return "start a worker in its place, unless a nanny does, and call recover()"
        if self.n_workers is not None and survivors < (self.min_workers or self.n_workers):
            return (
                f"call recover() to wait for n_workers={self.n_workers}, or list the workers that "
                "remain in recover(workers=...) to go on with those"
            )
        return "call recover() to go on with the workers that remain"

    def fits(self, size: int) -> bool:
        """Return whether the settings allow a grid of this size."""
        try:
            self.grid(size)
        except ValueError:
            return False
        return True

    def grid(self, size: int) -> tuple[int, int]:
        """Return the squarest grid of this size that the settings allow, preferring a tall one."""
        if self.mesh is not None:
            grid = grid_of(self.mesh)
            if math.prod(grid) != size:
                raise ValueError(
                    f"mesh={dict(self.mesh)} needs {math.prod(grid)} workers, not {size}; "
                    "use another mesh, or other workers"
                )
            return grid
        grids = [(size // cols, cols) for cols in range(1, size + 1) if size % cols == 0]
        fitting = [
            (rows, cols)
            for rows, cols in grids
            if self.prows in (None, rows) and self.pcols in (None, cols)
        ]
        if not fitting:
            given = (f"{name}={getattr(self, name)}" for name in ("prows", "pcols"))
            raise ValueError(
                f"a grid with {', '.join(text for text in given if not text.endswith('None'))} "
                f"does not fit {size} workers; use one of (prows x pcols) "
                f"{', '.join(f'{rows}x{cols}' for rows, cols in grids)}, or other workers"
            )
        return min(fitting, key=lambda grid: (sum(grid), grid[1]))
