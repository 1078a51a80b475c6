"""Staging, on a simulated accelerator: this checks the order of our copies and waits, not CUDA.

The simulated streams are as lazy as CUDA's may be. Nothing that is queued on one runs until the
host waits for that stream, so a missing or misplaced wait gives wrong values.
"""

import contextlib
import functools
import threading

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed


class Stream:
    def __init__(self, device=None):
        self.queue = []

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()


class Accelerator(threading.local):
    """What `torch.cuda` is to CUDA. Each thread has its own current stream."""

    Stream = Stream

    def __init__(self):
        self.current = Stream()

    def current_stream(self, device=None):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


accelerator = Accelerator()


class Remote(torch.Tensor):
    """A tensor on that accelerator, which borrows the name "meta". It holds `memory`."""

    @staticmethod
    def __new__(cls, memory):
        layout = {"strides": memory.stride(), "dtype": memory.dtype, "device": "meta"}
        tensor = torch.Tensor._make_wrapper_subclass(cls, memory.shape, **layout)
        tensor.memory = memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        plain = [each.memory if isinstance(each, Remote) else each for each in arguments]
        run = functools.partial(function, *plain, **options or {})
        if function.is_view:
            views = run()
            return [Remote(view) for view in views] if isinstance(views, list) else Remote(views)
        assert function._schema.is_mutable, function
        accelerator.current.queue.append(run)
        if function is torch.ops.aten.copy_.default:
            assert arguments[2], "a blocking copy"
            assert any(each.data_ptr() in pinned for each in plain[:2]), (
                "a copy with pageable memory"
            )
        return arguments[0]


pinned = set()


def empty(*shape, pin_memory=False, real=torch.empty, **options):
    tensor = real(*shape, **options).fill_(-1)
    (pinned.add if pin_memory else pinned.discard)(tensor.data_ptr())
    return tensor


def staged_calls():
    import allsum
    from allsum.torch import compat, staging

    torch.meta, torch.empty = accelerator, empty
    compat.is_dry_run = lambda tensors: False  # These meta tensors do have data.
    rank = dist.get_rank()
    with pytest.raises(allsum.InputError, match="not on meta"):
        dist.all_reduce(Remote(torch.zeros(1)))
    staging.DEVICE_TYPES.add("meta")

    def computed(*values):
        """Return a tensor whose values a kernel has yet to write."""
        return Remote(torch.zeros(len(values))).add_(torch.tensor(values, dtype=torch.float32))

    for finish in (
        lambda work: work.wait(),
        lambda work: work.get_future().wait(),
        lambda work: next(filter(None, iter(work.is_completed, None))),
    ):
        work = dist.all_reduce(x := computed(1 + rank, 10), async_op=True)
        accelerator.current.queue.append(later := functools.partial(pytest.fail, "it was awaited"))
        finish(work)
        assert x.memory.tolist() == [3, 20]
        accelerator.current.queue.remove(later)

    # A kernel that still has to write an output must not undo the result.
    dist.all_gather_single(gathered := computed(7, 7), computed(rank))
    dist.broadcast(shared := computed(rank + 5), 1)
    dist.reduce(reduced := computed(rank + 1), 0)
    uneven = computed(*[7] * (1 + 2 * rank))
    dist.all_to_all_single(
        uneven, computed(rank, rank + 2), [[1, 0], [1, 2]][rank], [[1, 1], [0, 2]][rank]
    )
    received = computed(7)
    dist.recv(received, 0) if rank else dist.send(computed(9), 1)
    accelerator.current.synchronize()
    return [each.memory.tolist() for each in (gathered, shared, reduced, uneven, received)]


def test_copies_and_waits_are_ordered_with_the_callers_stream(torch_ranks):
    assert torch_ranks(staged_calls, 2) == [
        [[0, 1], [6], [3], [0], [7]],
        [[0, 1], [6], [2], [2, 1, 3], [9]],
    ]
