"""Chooses a session's workers, their order, and the backend that all of them can run."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ccl_session.backends import BACKENDS, GPU_BACKENDS
from ccl_session.backends.protocol import ProbeResult
from ccl_session.errors import BackendUnavailableError
from ccl_session.session.backend_options import host_of, is_encrypted
from ccl_session.session.scheduler.operation import Operation

_MOST_LISTED = 16


def _natural(text: object) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(text)))]


def in_default_order(
    names: Mapping[str, object], findings: Mapping[str, ProbeResult] | None = None
) -> list[str]:
    def place(worker: str) -> tuple[object, ...]:
        device = findings[worker].device_id if findings else ""
        return _natural(host_of(worker)), device, _natural(names[worker])

    return sorted(names, key=place)


def resolve(requested: Sequence[object], names: Mapping[str, object]) -> list[str]:
    """Addresses of the listed workers. Raises ``LookupError`` for one that is not there."""
    known = {str(name): address for address, name in names.items()}
    known |= {address.partition("://")[2]: address for address in names}
    known |= {address: address for address in names}
    addresses: list[str] = []
    for entry in requested:
        if str(entry) not in known:
            listed = [f"{address} (name {name!r})" for address, name in names.items()]
            raise LookupError(
                f"workers lists {entry!r}, which is not in the cluster; choose from "
                f"{', '.join(listed[:_MOST_LISTED]) or 'none'}"
            )
        addresses.append(known[str(entry)])
    if len(set(addresses)) < len(addresses):
        repeated = next(address for address in addresses if addresses.count(address) > 1)
        raise ValueError(f"workers lists {repeated} more than once; a worker holds one rank")
    return addresses


async def choose_backend(
    operation: Operation, wanted: str
) -> tuple[str, dict[str, ProbeResult], list[str]]:
    """The backend, each worker's findings, and warnings for the user."""
    workers, settings = operation.workers, operation.session.settings
    encrypted = any(map(is_encrypted, workers))
    warnings: list[str] = []
    for backend in BACKENDS if wanted == "auto" else [wanted]:
        if wanted == "auto" and encrypted and backend == "ucx":
            continue
        answers = await operation.step("probe", dict.fromkeys(workers, (backend, settings)))
        found = {w: a for w, a in zip(workers, answers, strict=True) if isinstance(a, ProbeResult)}
        refusals = {w: a for w, a in zip(workers, answers, strict=True) if w not in found}
        problem = _describe_refusals(refusals) or _conflict(backend, found, settings.share_gpu)
        if problem is not None and refusals and backend in GPU_BACKENDS:
            problem = "\n".join([problem, *_list_libraries(found)])
        if problem is None and wanted == "auto" and encrypted and backend != "tcp":
            problem = (
                f"the cluster uses TLS, and {backend} would send data in clear text; "
                f"pass backend={backend!r} to accept that"
            )
        if problem is None:
            return backend, found, warnings
        if wanted != "auto":
            raise BackendUnavailableError(f"backend {backend!r} cannot run: {problem}")
        if backend in GPU_BACKENDS and (found or any(has_gpu for _, has_gpu in refusals.values())):
            warnings.append(
                f"backend='auto' leaves GPUs unused, as {backend} cannot run: {problem}"
            )
    raise AssertionError("every worker can run tcp")


def _describe_refusals(refusals: Mapping[str, tuple[str, bool]]) -> str | None:
    by_reason = defaultdict(list)
    for worker, (reason, _) in refusals.items():
        by_reason[reason].append(worker)
    lines = [
        f"on {', '.join(workers[:_MOST_LISTED])}, {reason}" for reason, workers in by_reason.items()
    ]
    return "\n".join(lines) or None


def _list_libraries(found: Mapping[str, ProbeResult]) -> list[str]:
    return [f"  {worker} has {f.version} at {f.path}" for worker, f in found.items()]


def _conflict(backend: str, found: Mapping[str, ProbeResult], share_gpu: bool) -> str | None:
    if backend not in GPU_BACKENDS:
        return None
    if len({findings.version for findings in found.values()}) > 1:
        lines = _list_libraries(found)
        return "\n".join(["the members' libraries differ; install one version on all:", *lines])
    modes = {findings.blocking_collectives: worker for worker, findings in found.items()}
    if len(modes) > 1:
        return (
            f"{modes[True]} would use blocking communicators for collectives, and {modes[False]} "
            "would not; give all the same NCCL_COMM_BLOCKING and ccl-session.blocking-collectives"
        )
    devices: dict[str, str] = {}
    slots: dict[str, str] = {}
    processes: dict[str, str] = {}
    for worker, findings in found.items():
        if (other := processes.setdefault(findings.process, worker)) != worker:
            return f"{other} and {worker} are in one process; give each worker its own"
        if (other := devices.setdefault(findings.device_id, worker)) != worker and not share_gpu:
            return (
                f"{other} and {worker} both use the GPU {findings.device}. Start one worker for "
                "each GPU, as dask-cuda does, or pass share_gpu=True for development"
            )
        other = slots.setdefault(findings.pci_address or worker, worker)
        if other != worker and not share_gpu:
            return (
                f"{other} and {worker} use MIG slices of the GPU {findings.device}, which NCCL "
                f"{findings.version} takes for one device. Use one slice of each GPU, or pass "
                "share_gpu=True, with which the ranks talk through sockets"
            )
    return None
