"""LSTM, GRU and RNN: their cells, and their layers over padded and packed sequences.

No kernel takes a batch of weights, and per-sample gradients need one, so under vmap the layers run step by step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import batched, forward_mode, values_in_batch
from opmatrix.polyfills.randomness import with_own_noise
from opmatrix.polyfills.rule import Rule, Values, try_vmap

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""Takes the linear maps of the input and of the hidden state, and the state, whose first part is the hidden one."""


def _case(values: Values) -> None:
    weights = [values(8, 2), values(8, 2)]
    state = [values(1, 1, 2), values(1, 1, 2)]
    try_vmap(lambda x: torch.lstm(x, state, weights, False, 1, 0.0, False, False, False)[0], values(2, 3, 1, 2))


recurrent = Rule(
    "recurrent", "LSTM, GRU, RNN and their cells have no batching rule, and the fused LSTM has no forward mode.", _case
)


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    enter, forget, candidate, leave = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (reset_x, update_x, new_x), (reset_h, update_h, new_h) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return (candidate + (update_x + update_h).sigmoid() * (state[0] - candidate),)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, state: ((from_input + from_hidden).relu(),),
}


def _as_state(hidden: Tensor | Sequence[Tensor]) -> State:
    return (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)


def one_step(
    cell: Cell, x: Tensor, hidden: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None
) -> Any:
    state = _as_state(hidden)
    state = cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _one_direction(
    cell: Cell, data: Tensor, sizes: list[int], state: State, weights: list[Tensor], has_biases: bool, reverse: bool
) -> tuple[Tensor, State]:
    w_ih, w_hh = weights[:2]
    b_ih, b_hh = weights[2:4] if has_biases else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    steps = F.linear(data, w_ih, b_ih).split(sizes)
    outputs = []
    for from_input in reversed(steps) if reverse else steps:
        # Packed sequences are sorted by length, so those that have this step come first.
        size = len(from_input)
        whole = size == len(state[0])
        running = state if whole else tuple(part[:size] for part in state)
        running = cell(from_input, F.linear(running[0], w_hh, b_hh), running)
        if projection is not None:
            running = (F.linear(running[0], projection), *running[1:])
        outputs.append(running[0])
        state = running if whole else tuple(torch.cat([a, b[size:]]) for a, b in zip(running, state, strict=True))
    return torch.cat(outputs[::-1] if reverse else outputs), state


def _layers(
    cell: Cell,
    data: Tensor,
    sizes: list[int],
    hidden: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout_p: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    directions = 1 + bidirectional
    count = len(weights) // (layers * directions)
    final_states = []
    for layer in range(layers):
        if layer and train and dropout_p:
            data = F.dropout(with_own_noise(data), dropout_p)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            state = tuple(part[index] for part in _as_state(hidden))
            own = weights[index * count : (index + 1) * count]
            output, state = _one_direction(cell, data, sizes, state, own, has_biases, reverse=direction == 1)
            outputs.append(output)
            final_states.append(state)
        data = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return data, *map(torch.stack, zip(*final_states, strict=True))


def padded(cell: Cell, x: Tensor, *options: Any) -> Any:
    if x.dim() != 3:
        return NotImplemented
    batch_first = options[-1]
    x = x.transpose(0, 1) if batch_first else x
    length, size = x.shape[:2]
    data, *state = _layers(cell, x.flatten(0, 1), [size] * length, *options[:-1])
    output = data.unflatten(0, (length, size))
    return output.transpose(0, 1) if batch_first else output, *state


def packed(cell: Cell, data: Tensor, sizes: Tensor, *options: Any) -> Any:
    if batched(sizes) or not (counts := values_in_batch(sizes)):
        return NotImplemented
    return _layers(cell, data, counts, *options)


def _tangent_fails(x: Tensor, *args: Any) -> bool:
    """An accelerator's kernels have no forward mode. The CPU's cells write in place, which batched tangents break."""
    return (not x.is_cpu or bool(dispatch.vmap_sizes())) and forward_mode(x, *args)


def _layer_fails(name: str, x: Tensor, *args: Any) -> bool:
    """cuDNN reads the addresses of its weights, and any layer that of its packed sizes. A transform hides those.

    The CPU has a fused LSTM below float64.
    """
    if not x.is_cpu or (isinstance(args[0], Tensor) and not args[0].is_floating_point()):
        return True
    is_fused = name == "lstm" and x.dtype != torch.float64
    return forward_mode(x, *args) if is_fused else _tangent_fails(x, *args)


def _needs_steps(name: str, dropout_at: int, *args: Any) -> bool:
    """With dropout the value cannot be the fused kernel's either, since a formula would draw other numbers."""
    layers, dropout_p, train = args[dropout_at - 1 : dropout_at + 2]
    return batched(*args) or (layers > 1 and dropout_p > 0 and train and _layer_fails(name, *args))


for _name, _cell in _CELLS.items():
    recurrent.rewrites(f"{_name}_cell")(partial(one_step, _cell))
    recurrent.differentiates(f"{_name}_cell", when=_tangent_fails)(partial(one_step, _cell))
    for _overload, _layer, _dropout_at in (("input", partial(padded, _cell), 5), ("data", partial(packed, _cell), 6)):
        _operator = f"{_name}.{_overload}"
        recurrent.rewrites(_operator, when=partial(_needs_steps, _name, _dropout_at), checked_with={"dropout": 0.0})(
            _layer
        )
        recurrent.differentiates(_operator, when=partial(_layer_fails, _name))(_layer)


@recurrent.patches("torch.nn.RNNBase.flatten_parameters")
def flatten_parameters(original: Callable[..., None], module: torch.nn.RNNBase) -> Any:
    """For cuDNN it reads the weights' addresses, which a transform hides. It only saves a copy, so it is left out."""
    return NotImplemented if all(weight.is_cpu for weight in module.parameters()) else None
