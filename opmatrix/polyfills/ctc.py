"""Connectionist temporal classification."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import batched, forward_or_second_order, reverse_order, values_in_batch
from opmatrix.polyfills.cases import Values, try_jvp
from opmatrix.polyfills.losses import MEAN, NONE
from opmatrix.polyfills.rule import Rule

_NEVER = -1e30
"""Stands for the logarithm of zero, whose derivatives would be NaN."""


def _case(values: Values) -> None:
    try_jvp(
        lambda x: F.ctc_loss(x.log_softmax(2), values(1, 1).long() + 1, torch.tensor([3]), torch.tensor([1])),
        values(3, 1, 2),
    )


ctc_loss = Rule("ctc_loss", _case)


def _log_likelihood(log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The forward algorithm, over the targets with a blank before, between and after them."""
    blanks = torch.full_like(targets, blank)
    states = F.pad(torch.stack([blanks, targets], 2).flatten(1), (0, 1), value=blank)
    may_skip = states != F.pad(states, (2, 0), value=blank)[:, :-2]
    emissions = log_probs.gather(2, states.expand(len(log_probs), -1, -1)).clamp_min(_NEVER)
    position = torch.arange(states.size(1), device=states.device)
    alpha = torch.where(position == 0, 0.0, _NEVER).to(log_probs.dtype).expand_as(states)
    for frame, emission in enumerate(emissions):
        earlier = F.pad(alpha, (2, 0), value=_NEVER)
        paths = torch.stack([alpha, earlier[:, 1:-1], torch.where(may_skip, earlier[:, :-2], _NEVER)])
        alpha = torch.where(frame < frames[:, None], paths.logsumexp(0) + emission, alpha)
    ends = (position == 2 * lengths[:, None]) | (position == 2 * lengths[:, None] - 1)
    return torch.where(ends, alpha, _NEVER).logsumexp(1)


def _kernel_fails(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, *options: Any) -> bool:
    return forward_or_second_order(log_probs) or batched(frames, lengths)


@ctc_loss.replaces("ctc_loss.IntList", "ctc_loss.Tensor", when=_kernel_fails)
def loss(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, reduction: int, zero: bool) -> Any:
    if targets.numel() == 0:
        return NotImplemented
    device = log_probs.device
    log_probs = log_probs if log_probs.dim() == 3 else log_probs[:, None]
    frames, lengths = (
        (sizes.to(device) if isinstance(sizes, Tensor) else torch.tensor(sizes, device=device)).long().flatten()
        for sizes in (frames, lengths)
    )
    targets = targets.to(device, torch.long)
    width = min(targets.size(-1), max([1, *(values_in_batch(lengths) or [targets.size(-1)])]))
    targets = targets if targets.dim() == 1 else targets[:, :width]
    position = torch.arange(width, device=device)
    if targets.dim() == 1:  # the targets of the whole batch, end to end
        targets = targets[((lengths.cumsum(0) - lengths)[:, None] + position).clamp_max(len(targets) - 1)]
    losses = -_log_likelihood(
        log_probs, torch.where(position < lengths[:, None], targets, blank), frames, lengths, blank
    )
    if reverse_order(log_probs) and not dispatch.is_innermost_derivative_forward():
        # torch's gradient has this term, which is zero in value, and has no gradient through a log_softmax.
        counted = torch.arange(len(log_probs), device=device)[:, None] < frames
        mass = torch.where(counted, log_probs.exp().sum(2), 0.0).sum(0)
        losses = losses + (mass - mass.detach())
    impossible = losses > -_NEVER / 2
    # Without `zero_infinity`, an impossible alignment has an infinite loss and no finite derivative.
    losses = torch.where(impossible, 0.0, losses) if zero else losses * torch.where(impossible, torch.inf, 1.0)
    return _reduced(losses, lengths, reduction)


def _reduced(losses: Tensor, lengths: Tensor, reduction: int) -> Tensor:
    if reduction == MEAN:
        return (losses / lengths.clamp_min(1)).mean()
    return losses if reduction == NONE else losses.sum()


# At first order, torch's own kernel takes the samples as one large batch.
@ctc_loss.redirects("ctc_loss.IntList")
def with_own_mean(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, *options: Any) -> Any:
    """For its mean, torch fills a new tensor through a pointer, which a transform hides."""
    blank, reduction, zero = options
    operator = torch.ops.aten.ctc_loss.IntList
    losses = dispatch.run_composite(operator, log_probs, targets, frames, lengths, blank, NONE, zero)
    return _reduced(losses, torch.tensor(lengths, device=losses.device), reduction)


@ctc_loss.redirects("ctc_loss.Tensor")
def with_lists(log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, *options: Any) -> Any:
    lists = values_in_batch(frames), values_in_batch(lengths)
    if not all(lists) or batched(frames, lengths) or frames.is_floating_point() or lengths.is_floating_point():
        return NotImplemented
    return torch.ops.aten.ctc_loss.IntList(log_probs, targets, *lists, *options)


def _as_one_batch(log_probs: Tensor, targets: Tensor, frames: list[int], lengths: list[int]) -> tuple[Any, ...]:
    size = len(targets)
    return log_probs.transpose(0, 1).flatten(1, 2), targets.flatten(0, 1), frames * size, lengths * size


@ctc_loss.batches("_ctc_loss")
def kernel(operator: Any, *args: Any) -> Any:
    return operator(*_as_one_batch(*args[:4]), *args[4:])


@ctc_loss.batches("_ctc_loss_backward")
def kernel_backward(operator: Any, upstream: Tensor, *args: Any) -> Any:
    saved = (tensor.flatten(0, 1).contiguous() for tensor in args[4:6])
    gradient = operator(upstream.flatten().contiguous(), *_as_one_batch(*args[:4]), *saved, *args[6:])
    return gradient.unflatten(1, upstream.shape).transpose(0, 1)
