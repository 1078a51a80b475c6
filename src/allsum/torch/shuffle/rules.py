"""SGD and Adam, corrected for replicas that are averaged in small groups.

A rank steps from x to y with its own gradient, and its group's mean of y is the next x. The *gap*
y - x, times D / lr, is in the units of a gradient, where D is what the rule divides by. It shows
how this rank's gradients have differed from the others', and feeds two corrections:

- the momentum moves towards the group's, so that one rank's noise is not applied again and again;
- the *drift*, which is added to each gradient, learns a lasting difference, as of a skewed shard.

The state lives in the wrapped optimiser, under torch's names, as views of a bucket's flat tensors.
"""

import inspect
import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from allsum.torch.shuffle.buckets import Bucket, working_type

DRIFT = "shuffle_drift"
RESIDUAL = "shuffle_residual"  # What rounding to 16 bits took from the parameter.
_PARTLY_USED = "shuffle_patchy"  # In some step, only some ranks had a gradient for it.
_MOMENTUM_SQ = "shuffle_exp_avg_avg_sq"
_PEAK_LR = "shuffle_peak_lr"

# A gap opens for as many steps as mixing takes, so both gains are divided by that number.
_MOMENTUM_GAIN = 0.8
_DRIFT_GAIN = 0.2
_DRIFT_KEPT = 0.99
# Adam sends one in this many of its mean squares. It is prime, and above any schedule's period.
_STRIDE = 17


class _Segment(NamedTuple):
    """Adjacent parameters that have the same options and have taken as many steps."""

    span: slice
    options: dict[str, Any]
    step: int


class CorrectedBucket(Bucket):
    """A bucket that takes the optimiser's step itself. It sends two flags for each parameter."""

    def __init__(
        self, parameters: list[Tensor], optimizer: Optimizer, ranks: int, mixing_steps: int
    ) -> None:
        super().__init__(parameters)
        self.step_count = 0  # The wrapper sets it before each step.
        self._optimizer, self._ranks, self._mixing_steps = optimizer, ranks, mixing_steps
        numbers = {
            parameter: number
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        self._numbers = [numbers[parameter] for parameter in parameters]
        self._states = [optimizer.state[parameter] for parameter in parameters]
        for state in self._states:  # SGD keeps no count, but tells a first step by its buffer.
            steps = state.get("step", state.get("momentum_buffer") is not None)
            state["step"] = torch.tensor(float(steps), dtype=torch.float32)
        self._fields: dict[str, Tensor] = {}
        self._rounded = any(each.dtype != working_type(each) for each in parameters)
        self._own, self.work = torch.empty_like(self.values), torch.empty_like(self.values)
        self._work_views = self.views(self.work)
        self._flags = self.extra[-2 * len(parameters) :].view(2, -1)

    @property
    def extra_size(self) -> int:
        return 2 * len(self.parameters)

    def field(self, name: str) -> Tensor:
        """Return one item of the parameters' state, flat. It starts as the optimiser's, or zero."""
        if name not in self._fields:
            flat = self._fields[name] = torch.zeros_like(self.values)
            for state, view in zip(self._states, self.views(flat), strict=True):
                if state.get(name) is not None:
                    view.copy_(state[name].to_dense())
                state[name] = view
        return self._fields[name]

    def descend(self, x: Tensor, gradient: Tensor, segment: _Segment) -> None:
        """Move `x` by a step. `gradient` is a part of `work`, and may be overwritten."""
        raise NotImplementedError

    def learn(
        self, gap: Tensor, segment: _Segment, momentum_gain: float, drift_gain: float
    ) -> None:
        """Correct the momentum and the drift by a gap."""
        raise NotImplementedError

    def before_average(self) -> None:
        used = [parameter.grad is not None for parameter in self.parameters]
        partly_used = [state.get(_PARTLY_USED, False) for state in self._states]
        self._flags.copy_(torch.tensor([used, partly_used]))
        self.idle = [not (a or b) for a, b in zip(used, partly_used, strict=True)]
        for parameter, view in zip(self.parameters, self._work_views, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.to_dense())
        if self._rounded:
            self.values.add_(self.field(RESIDUAL))
        for state, idle in zip(self._states, self.idle, strict=True):
            state["step"].add_(not idle)
        for options in self._optimizer.param_groups:
            options[_PEAK_LR] = max(options.get(_PEAK_LR, 0.0), float(options["lr"]))
        for segment in self._segments():
            x, gradient, options = (
                self.values[segment.span],
                self.work[segment.span],
                segment.options,
            )
            if options["maximize"]:
                gradient.neg_()
            gradient.add_(self.field(DRIFT)[segment.span])
            if decay := float(options["weight_decay"]):
                if options.get("decoupled_weight_decay"):
                    x.mul_(1 - float(options["lr"]) * decay)
                else:
                    gradient.add_(x, alpha=decay)
            self.descend(x, gradient, segment)
        self._own.copy_(self.values)

    def after_average(self) -> None:
        # Drifts cancel only if all ranks apply theirs, so a missing gradient must count as zero.
        for index, (used, partly_used) in enumerate(zip(*self._flags.tolist(), strict=True)):
            if partly_used or 0 < used < 1:
                self._states[index][_PARTLY_USED], self.idle[index] = True, False
        gap = self._own.sub_(self.values)
        for segment in self._segments():
            # The peak rate, since rounding would swamp a gap that is divided by a rate near zero.
            if scale := segment.options[_PEAK_LR] * self._mixing_steps:
                self.field(DRIFT)[segment.span].mul_(_DRIFT_KEPT)
                self.learn(gap[segment.span], segment, _MOMENTUM_GAIN / scale, _DRIFT_GAIN / scale)

    def unpack(self) -> None:
        super().unpack()
        if self._rounded:
            torch._foreach_copy_(self._work_views, self.parameters)
            torch.sub(self.values, self.work, out=self.field(RESIDUAL))

    def _segments(self) -> list[_Segment]:
        keys = [
            None if idle else (number, int(state["step"]))
            for idle, number, state in zip(self.idle, self._numbers, self._states, strict=True)
        ]
        segments, first = [], 0
        for key, alike in groupby(keys):
            end = first + len(list(alike))
            if key:
                span = slice(self.starts[first], self.starts[end])
                segments.append(_Segment(span, self._optimizer.param_groups[key[0]], key[1]))
            first = end
        return segments


class CorrectedSGD(CorrectedBucket):
    """Its step is linear, so the mean of the replicas moves as SGD would on their gradients."""

    def descend(self, x: Tensor, gradient: Tensor, segment: _Segment) -> None:
        options = segment.options
        if kept := options["momentum"]:
            momentum = self.field("momentum_buffer")[segment.span].mul_(kept)
            momentum.add_(gradient, alpha=1 - options["dampening"] if segment.step > 1 else 1)
            gradient = gradient.add_(momentum, alpha=kept) if options["nesterov"] else momentum
        x.sub_(gradient, alpha=float(options["lr"]))

    def learn(
        self, gap: Tensor, segment: _Segment, momentum_gain: float, drift_gain: float
    ) -> None:
        if kept := segment.options["momentum"]:
            self.field("momentum_buffer")[segment.span].add_(gap, alpha=momentum_gain)
        self.field(DRIFT)[segment.span].add_(gap, alpha=drift_gain * (1 - kept))


class CorrectedAdam(CorrectedBucket):
    """Adam should divide by the size of the mean gradient, and a rank sees only its own.

    Averaging divides noise's power by the number of ranks, and leaves the signal's alone. So each
    number's power is estimated as a share of its second moment, for the noise, plus a multiple of
    the mean square of its momentum, for the signal. Ranks that scaled differently would settle at
    the wrong point, so the message also carries some of both mean squares, in rotation.
    """

    @property
    def extra_size(self) -> int:
        return 2 * math.ceil(self.size / _STRIDE) + super().extra_size

    def descend(self, x: Tensor, gradient: Tensor, segment: _Segment) -> None:
        options, span = segment.options, segment.span
        beta1, beta2 = map(float, options["betas"])
        unbias1, unbias2 = 1 / (1 - beta1**segment.step), 1 / (1 - beta2**segment.step)
        momentum = self.field("exp_avg")[span].lerp_(gradient, 1 - beta1)
        second = self.field("exp_avg_sq")[span].mul_(beta2)
        second.addcmul_(gradient, gradient, value=1 - beta2)
        signal = self.field(_MOMENTUM_SQ)[span].mul_(beta2)
        signal.addcmul_(momentum, momentum, value=(1 - beta2) * unbias1**2)
        # Momentum damps a signal that changes, and keeps some noise: hence 2, and under 1 / ranks.
        power = torch.mul(second, 1 / (2 * self._ranks - 1), out=gradient).add_(signal, alpha=2)
        power.clamp_(max=second)
        if options["amsgrad"]:
            power.copy_(self.field("max_exp_avg_sq")[span].clamp_(min=power))
        divisor = power.mul_(unbias2).sqrt_().add_(options["eps"])  # It stays in `work`.
        x.addcdiv_(momentum, divisor, value=-float(options["lr"]) * unbias1)

    def learn(
        self, gap: Tensor, segment: _Segment, momentum_gain: float, drift_gain: float
    ) -> None:
        gap.mul_(self.work[segment.span])
        bias = 1 - float(segment.options["betas"][0]) ** segment.step
        self.field("exp_avg")[segment.span].add_(gap, alpha=momentum_gain * bias)
        self.field(DRIFT)[segment.span].add_(gap, alpha=drift_gain)

    def before_average(self) -> None:
        self.field("exp_avg")  # torch expects all of a state or none, even of an idle parameter.
        super().before_average()
        for moments, sent in self._shared():
            sent.copy_(moments)

    def after_average(self) -> None:
        for moments, sent in self._shared():
            moments.copy_(sent)
        super().after_average()

    def _shared(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the moments whose turn it is, each with its place in the message."""
        for index, name in enumerate(("exp_avg_sq", _MOMENTUM_SQ)):
            moments = self.field(name)[self.step_count % _STRIDE :: _STRIDE]
            yield moments, self.extra[index * len(moments) :][: len(moments)]


def find_rule(optimizer: Optimizer) -> type[CorrectedBucket] | None:
    """Return the corrected form of an optimiser, unless it has a step of its own."""
    step = inspect.unwrap(type(optimizer).step)
    rules = {inspect.unwrap(SGD.step): CorrectedSGD, inspect.unwrap(Adam.step): CorrectedAdam}
    return None if optimizer.defaults.get("differentiable") else rules.get(step)
