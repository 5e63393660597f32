"""Chooses the backend that all of a session's workers can run, or says why there is none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from ccl_session._advice import Advice, AdviceText
from ccl_session.backends import BACKENDS, GPU_BACKENDS
from ccl_session.backends.protocol import ProbeResult
from ccl_session.errors import BackendUnavailableError
from ccl_session.session.backend_options import is_encrypted
from ccl_session.session.messages import Probe, ProbeRefusal
from ccl_session.session.scheduler.operation import Operation
from ccl_session.session.scheduler.worker_order import MOST_LISTED


async def choose_backend(
    operation: Operation, wanted: str
) -> tuple[str, dict[str, ProbeResult], list[str]]:
    """Return the backend, what each worker found when it probed it, and warnings for the user."""
    workers, settings = operation.workers, operation.session.settings
    must_encrypt = wanted == "auto" and any(map(is_encrypted, workers))
    warnings: list[str] = []
    for backend in BACKENDS if wanted == "auto" else [wanted]:
        if must_encrypt and backend == "ucx":
            continue
        replies = await operation.ask_all(dict.fromkeys(workers, Probe(backend, settings)))
        by_worker = dict(zip(workers, replies, strict=True))
        probes = {w: reply for w, reply in by_worker.items() if isinstance(reply, ProbeResult)}
        refusals = {w: reply for w, reply in by_worker.items() if isinstance(reply, ProbeRefusal)}
        is_gpu = backend in GPU_BACKENDS
        problem: str | None = None
        if refusals:
            libraries = _list_libraries(probes) if is_gpu else []
            problem = AdviceText.lines([*_list_refusals(refusals), *libraries])
        elif is_gpu:
            problem = _find_conflict(probes, settings.share_gpu)
        if problem is None and must_encrypt and backend != "tcp":
            problem = AdviceText(
                f"the cluster uses TLS, and {backend} would send data in clear text",
                Advice("; pass {} to accept that", "backend", backend),
            )
        if problem is None:
            return backend, probes, warnings
        if wanted != "auto":
            raise BackendUnavailableError(AdviceText(f"backend {backend!r} cannot run: ", problem))
        if is_gpu and (probes or any(refusal.has_gpu for refusal in refusals.values())):
            start = f"backend='auto' leaves GPUs unused, as {backend} cannot run: "
            warnings.append(AdviceText(start, problem))
    raise AssertionError("every worker can run tcp")


def _list_refusals(refusals: Mapping[str, ProbeRefusal]) -> list[str]:
    by_reason = defaultdict(list)
    for worker, refusal in refusals.items():
        by_reason[refusal.reason].append(worker)
    return [
        AdviceText(f"on {', '.join(workers[:MOST_LISTED])}, ", reason)
        for reason, workers in by_reason.items()
    ]


def _list_libraries(probes: Mapping[str, ProbeResult]) -> list[str]:
    return [f"  {worker} has {probe.version} at {probe.path}" for worker, probe in probes.items()]


def _find_conflict(probes: Mapping[str, ProbeResult], share_gpu: bool) -> str | None:
    """Say why workers that can each run a GPU backend cannot run it together, if they cannot."""
    if len({probe.version for probe in probes.values()}) > 1:
        lines = _list_libraries(probes)
        return "\n".join(["the members' libraries differ; install one version on all:", *lines])
    modes = {probe.blocking_collectives: worker for worker, probe in probes.items()}
    if len(modes) > 1:
        return (
            f"{modes[True]} would use blocking communicators for collectives, and {modes[False]} "
            "would not; give all the same NCCL_COMM_BLOCKING and ccl-session.blocking-collectives"
        )
    by_process: dict[str, str] = {}
    by_device: dict[str, str] = {}
    by_pci_address: dict[str, str] = {}
    for worker, probe in probes.items():
        if (other := by_process.setdefault(probe.process, worker)) != worker:
            return f"{other} and {worker} are in one process; give each worker its own"
        if share_gpu:
            continue
        if (other := by_device.setdefault(probe.device_id, worker)) != worker:
            return AdviceText(
                f"{other} and {worker} both use the GPU {probe.device}. Start one worker for each "
                "GPU, as dask-cuda does",
                Advice(", or pass {} for development", "share_gpu", True),
            )
        if (other := by_pci_address.setdefault(probe.pci_address or worker, worker)) != worker:
            return AdviceText(
                f"{other} and {worker} use MIG slices of the GPU {probe.device}, which NCCL "
                f"{probe.version} takes for one device. Use one slice of each GPU",
                Advice(
                    ", or pass {}, with which the ranks talk through sockets", "share_gpu", True
                ),
            )
    return None
