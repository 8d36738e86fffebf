"""Connectionist temporal classification."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import forward_mode, values_in_batch
from opmatrix.polyfills.losses import MEAN, NONE
from opmatrix.polyfills.rule import Rule, Values, try_jvp

_NEVER = -1e30
"""Stands for the logarithm of zero, whose derivatives would be NaN."""


def _case(values: Values) -> None:
    try_jvp(
        lambda x: F.ctc_loss(x.log_softmax(2), values(1, 1).long() + 1, torch.tensor([3]), torch.tensor([1])),
        values(3, 1, 2),
    )


ctc_loss = Rule("ctc_loss", "ctc_loss has no batching rule, no forward mode and no second derivative.", _case)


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


def _as_tensor(lengths: Any, device: torch.device) -> Tensor:
    return (
        (lengths.to(device) if isinstance(lengths, Tensor) else torch.tensor(lengths, device=device)).long().flatten()
    )


def _padded(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """One row for each sequence, as long as the longest target. The kernel reads the lengths too."""
    width = min(targets.size(-1), max([1, *(values_in_batch(lengths) or [targets.size(-1)])]))
    position = torch.arange(width, device=targets.device)
    if targets.dim() == 1:  # the targets of the whole batch, end to end
        targets = targets[((lengths.cumsum(0) - lengths)[:, None] + position).clamp_max(len(targets) - 1)]
    return torch.where(position < lengths[:, None], targets[:, :width], blank)


def _losses(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, zero_infinity: bool) -> Tensor:
    device = log_probs.device
    frames, lengths = _as_tensor(frames, device), _as_tensor(lengths, device)
    targets = targets.to(device, torch.long) if targets.numel() else lengths.new_full((len(lengths), 1), blank)
    # Frames beyond a sequence's end can hold anything.
    counted = (torch.arange(len(log_probs), device=device)[:, None] < frames)[..., None]
    log_probs = torch.where(counted, log_probs, 0.0)
    losses = -_log_likelihood(log_probs, _padded(targets, lengths, blank), frames, lengths, blank)
    # Without `zero_infinity`, an impossible alignment has an infinite loss and no finite derivative.
    impossible = losses > -_NEVER / 2
    if not dispatch.is_innermost_derivative_forward():
        # torch's gradient has this term, which has no gradient through a log_softmax.
        losses = losses + log_probs.exp().sum((0, 2))
    return torch.where(impossible, 0.0, losses) if zero_infinity else losses * torch.where(impossible, torch.inf, 1.0)


def _reduced(losses: Tensor, lengths: Any, reduction: int) -> Tensor:
    if reduction == MEAN:
        return (losses / _as_tensor(lengths, losses.device).clamp_min(1)).mean()
    return losses if reduction == NONE else losses.sum()


@ctc_loss.differentiates("ctc_loss.IntList", "ctc_loss.Tensor", when=forward_mode)
def loss(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, reduction: int, zero: bool) -> Any:
    log_probs = log_probs if log_probs.dim() == 3 else log_probs[:, None]
    return _reduced(_losses(log_probs, targets, frames, lengths, blank, zero), lengths, reduction)


@ctc_loss.intercepts("ctc_loss.IntList", "ctc_loss.Tensor")
def with_own_mean(overload: dispatch.Overload, *args: Any) -> Any:
    """For its mean, torch fills a new tensor through a pointer, which a transform hides."""
    log_probs, targets, frames, lengths, blank, reduction, zero_infinity = args
    losses = overload.run_composite(log_probs, targets, frames, lengths, blank, NONE, zero_infinity)
    return _reduced(losses, lengths, reduction)


def _as_one_batch(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any) -> tuple[Any, ...]:
    size = len(targets)
    if isinstance(lengths, Tensor):
        if targets.dim() == 2:
            # Targets that lie end to end must add up in each sample. If not, the kernel gets a negative length.
            lengths = lengths.reshape(size, -1)
            lengths = torch.where(lengths.sum(1, keepdim=True) == targets.size(1), lengths, -1)
        frames, lengths = frames.flatten(), lengths.flatten()
    else:
        frames, lengths = frames * size, lengths * size
    return log_probs.transpose(0, 1).flatten(1, 2), targets.flatten(0, 1), frames, lengths


# The width of the second result is that of the longest target, so the first sample does not show it.
@ctc_loss.batches("_ctc_loss", "_ctc_loss.Tensor", checked=False)
def kernel(operator: Any, *args: Any) -> Any:
    results = operator(*_as_one_batch(*args[:4]), *args[4:])
    return tuple(result.unflatten(0, (len(args[0]), -1)) for result in results)


@ctc_loss.batches("_ctc_loss_backward", "_ctc_loss_backward.Tensor", checked=False)
def kernel_backward(operator: Any, upstream: Tensor, *args: Any) -> Any:
    saved = (tensor.flatten(0, 1).contiguous() for tensor in args[4:6])
    gradient = operator(upstream.flatten().contiguous(), *_as_one_batch(*args[:4]), *saved, *args[6:])
    return gradient.unflatten(1, upstream.shape).transpose(0, 1)


for _backward in ("_ctc_loss_backward", "_ctc_loss_backward.Tensor"):
    ctc_loss.differentiates_backward(_backward, "log_probs targets input_lengths target_lengths blank zero_infinity")(
        _losses
    )
