"""A small model, its data, and its training in one process, which the others must match."""

import functools

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from ccl_session.torch import process_group

STEPS, ROWS = 3, 16


def device_of(handle):
    return "cpu" if handle.backend == "tcp" else "cuda"


def on_ranks(comms, body, *args, **kwargs):
    """Runs ``body(handle, device, ...)`` in a block. It asserts on each rank."""
    device = kwargs.pop("device", None)

    def job(handle):
        with process_group(handle):
            return body(handle, device or device_of(handle), *args, **kwargs)

    return comms.run(job)


def new_model(device):
    """In float64, so that the order of a sum hides no error. No width is a multiple of 4."""
    torch.manual_seed(0)
    layers = [nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 7), nn.Tanh(), nn.Linear(7, 3)]
    return nn.Sequential(*layers).to(device, torch.float64)


def batch(step, device, part=0, parts=1):
    rows = torch.randn(ROWS, 9, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
    return rows.chunk(parts)[part].to(device).split([6, 3], dim=1)


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5, foreach=False)


def train(model, device, part=0, parts=1, steps=range(STEPS), optimizer=None):
    optimizer = optimizer or new_optimizer(model)
    for step in steps:
        x, y = batch(step, device, part, parts)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return model


def weights(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole]).cpu()


@functools.cache
def alone(steps=STEPS):
    return weights(train(new_model("cpu"), "cpu", steps=range(steps)))


def assert_trained(model, steps=STEPS, atol=1e-12):
    assert (alone(steps) - alone(0)).abs().max() > 20 * atol
    assert_close(weights(model), alone(steps), rtol=0, atol=atol)
