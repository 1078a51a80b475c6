"""Calls on tensors that hold no data. Gloo accepts them, so each job runs under both backends."""

import contextlib
import importlib

import pytest

import allsum

torch = pytest.importorskip("torch")
dist = torch.distributed

both_backends = pytest.mark.parametrize("backend", ["gloo", "allsum"])


def every_call(make):
    is_root = dist.get_rank() == 0
    dist.all_reduce(make(4))
    assert dist.all_reduce(make(4), async_op=True).wait()
    dist.all_reduce(make(4), async_op=True).get_future().wait()
    dist.broadcast(make(4), 0)
    dist.reduce(make(4), 0)
    dist.all_gather([make(4), make(4)], make(4))
    dist.all_gather_single(make(8), make(4))
    dist.reduce_scatter_single(make(4), make(8))
    dist.all_to_all_single(make(4), make(4))
    dist.gather(make(4), [make(4), make(4)] if is_root else None, 0)
    dist.scatter(make(4), [make(4), make(4)] if is_root else None, 0)
    dist.send(make(4), 1) if is_root else dist.recv(make(4), 0)


def dry_run(kind):
    from torch._subclasses.fake_tensor import FakeTensorMode

    importlib.import_module("torch.distributed._tools.fake_collectives")  # Gloo's Meta kernels.
    fake_mode, real = FakeTensorMode(allow_non_fake_inputs=True), torch.ones(8)
    parts = {4: real[:4], 8: real}
    mode, make = {
        "meta": (contextlib.nullcontext(), lambda n: torch.ones(n, device="meta")),
        "meta by default": (torch.device("meta"), torch.ones),
        "fake": (contextlib.nullcontext(), lambda n: fake_mode.from_tensor(torch.ones(n))),
        "fake mode": (fake_mode, torch.ones),
        "real in fake mode": (fake_mode, parts.get),
    }[kind]
    for _ in range(1 + dist.get_rank()):  # Nothing is sent, so the ranks need not agree.
        with mode:
            every_call(make)
    dist.all_reduce(real)
    return real.tolist()


def dry_runs():
    kinds = ["meta", "meta by default", "fake", "fake mode", "real in fake mode"]
    return [dry_run(kind) for kind in kinds]


@both_backends
def test_a_dry_run_sends_nothing_and_the_group_goes_on(torch_ranks, backend):
    assert torch_ranks(dry_runs, 2, backend=backend) == [[[2] * 8] * 5] * 2


def without_memory():
    def emptied(n):
        (tensor := torch.ones(n))[:0].untyped_storage().resize_(0)
        return tensor.resize_(0)

    every_call(emptied)
    every_call(lambda n: torch.ones(n, 0))
    dist.all_reduce(zero := torch._efficientzerotensor(4))
    return zero.clone().tolist()


@both_backends
def test_tensors_without_memory(torch_ranks, backend):
    assert torch_ranks(without_memory, 2, backend=backend) == [[0] * 4] * 2


def traced():
    from torch.fx.experimental.proxy_tensor import make_fx

    for mode in ("real", "fake"):
        with pytest.raises(allsum.InputError, match="functional_collectives"):
            make_fx(lambda x: dist.all_reduce(x), tracing_mode=mode)(torch.ones(2))


def test_a_traced_graph_never_loses_a_call(torch_ranks):
    torch_ranks(traced, 1)
