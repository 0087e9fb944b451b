"""Fused LSTM and GRU cells, and their gradients.

An LSTM's weights have four blocks of columns, one to a gate. An `order` such as "icfo" names them:
input gate, cell input, forget gate and output gate.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels.nn_inputs import narrow, require_rank, require_shape
from cluster.eager.kernels.numerics import widen
from cluster.eager.table import Kernel, Namespace, add_kernels, kernel

_Arrays: TypeAlias = tuple[Any, ...]


class _Cell(NamedTuple):
    """The inputs that every LSTM op has, under TensorFlow's names. `wc*` are the peepholes."""

    x: Array
    cs_prev: Array
    h_prev: Array
    w: Array
    wci: Array
    wcf: Array
    wco: Array
    b: Array


def _checked_cell(inputs: Sequence[Array], rank: int, use_peephole: bool) -> _Cell:
    cell = _Cell(*map(widen, inputs))
    require_rank(rank, x=cell.x)
    require_rank(2, cs_prev=cell.cs_prev)
    require_rank(1, wci=cell.wci, wcf=cell.wcf, wco=cell.wco)
    (batch, features), units = cell.x.shape[-2:], cell.cs_prev.shape[1]
    require_shape((batch, units), cs_prev=cell.cs_prev, h_prev=cell.h_prev)
    require_shape((features + units, 4 * units), w=cell.w)
    require_shape((4 * units,), b=cell.b)
    if use_peephole or rank == 3:  # TensorFlow's single cells take any size for what they ignore
        require_shape((units,), wci=cell.wci, wcf=cell.wcf, wco=cell.wco)
    return cell


def _sigmoid(xp: Namespace, x: Array) -> Any:
    if xp is np:
        return 1 / (1 + np.exp(-x))
    import jax

    return jax.nn.sigmoid(x)  # the formula's own derivative is NaN where exp overflows


def _advance(
    xp: Namespace,
    cell: _Cell,
    gates: Array,
    cs_prev: Array,
    order: str,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> _Arrays:
    """One step's (i, cs, f, o, ci, co, h), from the gates before their activations."""
    units = cs_prev.shape[1]
    i, ci, f, o = (gates[:, at * units : (at + 1) * units] for at in map(order.index, "icfo"))
    f = f + forget_bias
    if use_peephole:
        i, f = i + cs_prev * cell.wci, f + cs_prev * cell.wcf
    i, ci, f = _sigmoid(xp, i), xp.tanh(ci), _sigmoid(xp, f)
    cs = i * ci + f * cs_prev
    if cell_clip > 0:
        cs = xp.clip(cs, -cell_clip, cell_clip)
    o, co = _sigmoid(xp, o + cs * cell.wco if use_peephole else o), xp.tanh(cs)
    return i, cs, f, o, ci, co, o * co


def _step_gradients(
    xp: Namespace, cell: _Cell, values: Sequence[Array], order: str, use_peephole: bool
) -> tuple[Any, Any]:
    """The gradients of one step's `cs_prev` and gates. As in TensorFlow, they ignore clipping."""
    cs_prev, i, f, o, ci, co, cs_grad, h_grad = values
    o_grad = o * (1 - o) * h_grad * co
    cs_grad = (1 - co * co) * h_grad * o + cs_grad
    if use_peephole:
        cs_grad = cs_grad + o_grad * cell.wco
    gates = {
        "i": i * (1 - i) * cs_grad * ci,
        "c": (1 - ci * ci) * cs_grad * i,
        "f": f * (1 - f) * cs_grad * cs_prev,
        "o": o_grad,
    }
    previous = cs_grad * f
    if use_peephole:
        previous = previous + gates["i"] * cell.wci + gates["f"] * cell.wcf
    return previous, xp.concatenate([gates[name] for name in order], axis=1)


def _peephole_gradients(
    xp: Namespace, cell: _Cell, gates: Array, cs_prev: Array, cs: Array, order: str, used: bool
) -> _Arrays:
    if not used:
        return tuple(map(xp.zeros_like, (cell.wci, cell.wcf, cell.wco)))
    of_gate = dict(zip(order, xp.split(gates, 4, axis=-1), strict=True))
    products = of_gate["i"] * cs_prev, of_gate["f"] * cs_prev, of_gate["o"] * cs
    return tuple(each.sum(axis=tuple(range(gates.ndim - 1))) for each in products)


def _narrowed(outputs: Sequence[Array], like: Array) -> _Arrays:
    return tuple(narrow(each, like.dtype) for each in outputs)


def _named(names: str, values: Sequence[Array]) -> dict[str, Array]:
    return dict(zip(names.split(), values, strict=True))


@kernel("LSTMBlockCell")
def lstm_cell(
    xp: Namespace, *inputs: Array, forget_bias: float, cell_clip: float, use_peephole: bool
) -> _Arrays:
    cell = _checked_cell(inputs, 2, use_peephole)
    gates = xp.concatenate([cell.x, cell.h_prev], axis=1) @ cell.w + cell.b
    outputs = _advance(xp, cell, gates, cell.cs_prev, "icfo", forget_bias, cell_clip, use_peephole)
    return _narrowed(outputs, inputs[0])


@kernel("LSTMBlockCellGrad")
def lstm_cell_grad(xp: Namespace, *inputs: Array, use_peephole: bool) -> _Arrays:
    cell = _checked_cell(inputs[:8], 2, use_peephole)
    require_shape(cell.cs_prev.shape, **_named("i cs f o ci co cs_grad h_grad", inputs[8:]))
    i, cs, *rest = map(widen, inputs[8:])
    previous, gates = _step_gradients(xp, cell, (cell.cs_prev, i, *rest), "icfo", use_peephole)
    peepholes = _peephole_gradients(xp, cell, gates, cell.cs_prev, cs, "icfo", use_peephole)
    return _narrowed((previous, gates, *peepholes), inputs[0])


class _Steps:
    """The first `seq_len_max` of a sequence's `length` steps.

    NumPy runs only those. Traced, their number may be unknown, so all run and the rest are masked.
    """

    def __init__(self, xp: Namespace, seq_len_max: Array, length: int) -> None:
        require_rank(0, seq_len_max=seq_len_max)
        if xp is np and not 0 <= seq_len_max <= length:
            raise InvalidArgumentError(
                f"'seq_len_max' must be from 0 to the {length} steps of 'x', not {seq_len_max}"
            )
        self._xp, self._count, self._length = xp, seq_len_max, length

    def select(self, sequence: Array) -> Any:
        if self._xp is np:
            return sequence[: int(self._count)]
        is_run = self._xp.arange(self._length) < self._count
        return self._xp.where(is_run[:, None, None], sequence, 0)

    def pad(self, sequence: Array) -> Any:
        """The sequence at full length, with zeros for the steps that were not run."""
        if self._xp is not np:
            return self.select(sequence)
        missing = self._length - len(sequence)
        return np.pad(sequence, ((0, missing), (0, 0), (0, 0))) if missing else sequence

    def scan(
        self,
        step: Callable[[_Arrays, _Arrays], tuple[_Arrays, _Arrays]],
        state: _Arrays,
        sequences: _Arrays,
        like: _Arrays,
        reverse: bool = False,
    ) -> tuple[_Arrays, _Arrays]:
        """`jax.lax.scan`. The stacked outputs have the shapes and dtypes of `like`."""
        if self._xp is not np:
            import jax

            return jax.lax.scan(step, state, sequences, reverse=reverse)
        outputs = tuple(np.empty(each.shape, each.dtype) for each in like)
        for at in range(len(sequences[0]))[:: -1 if reverse else 1]:
            state, values = step(state, tuple(each[at] for each in sequences))
            for output, value in zip(outputs, values, strict=True):
                output[at] = value
        return state, outputs


def _project(x: Array, w: Array) -> Any:
    """`x @ w` for a whole sequence, as one matrix product."""
    steps, batch, width = x.shape
    return (x.reshape(steps * batch, width) @ w).reshape(steps, batch, w.shape[1])


def _run_lstm(
    xp: Namespace,
    inputs: Sequence[Array],
    order: str,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> _Arrays:
    cell = _checked_cell(inputs[1:], 3, use_peephole)
    steps, features = _Steps(xp, inputs[0], len(cell.x)), cell.x.shape[2]
    from_x, recurrent = _project(steps.select(cell.x), cell.w[:features]), cell.w[features:]
    from_x += cell.b

    def step(state: _Arrays, values: _Arrays) -> tuple[_Arrays, _Arrays]:
        gates = values[0] + state[1] @ recurrent
        outputs = _advance(xp, cell, gates, state[0], order, forget_bias, cell_clip, use_peephole)
        return (outputs[1], outputs[-1]), outputs

    like = (from_x[..., : len(recurrent)],) * 7
    _, outputs = steps.scan(step, (cell.cs_prev, cell.h_prev), (from_x,), like)
    return _narrowed([steps.pad(each) for each in outputs], inputs[1])


@kernel("BlockLSTM")
def block_lstm(
    xp: Namespace, *inputs: Array, forget_bias: float, cell_clip: float, use_peephole: bool
) -> _Arrays:
    return _run_lstm(xp, inputs, "icfo", forget_bias, cell_clip, use_peephole)


@kernel("BlockLSTMV2")
def block_lstm_v2(xp: Namespace, *inputs: Array, cell_clip: float, use_peephole: bool) -> _Arrays:
    return _run_lstm(xp, inputs, "ifco", 0.0, cell_clip, use_peephole)


def _block_lstm_grad(order: str) -> Kernel:
    def run(xp: Namespace, seq_len_max: Array, *inputs: Array, use_peephole: bool) -> _Arrays:
        cell = _checked_cell(inputs[:8], 3, use_peephole)
        length, _, features = cell.x.shape
        saved = _named("i cs f o ci co h cs_grad h_grad", inputs[8:])
        require_shape((length, *cell.cs_prev.shape), **saved)
        steps = _Steps(xp, seq_len_max, length)
        i, cs, f, o, ci, co, h, cs_grad, h_grad = (steps.select(widen(x)) for x in inputs[8:])
        cs_prev = xp.concatenate([cell.cs_prev[None], cs])[:-1]
        h_prev = xp.concatenate([cell.h_prev[None], h])[:-1]
        recurrent = cell.w[features:].T

        def step(later: _Arrays, values: _Arrays) -> tuple[_Arrays, _Arrays]:
            values = *values[:-2], values[-2] + later[0], values[-1] + later[1]
            previous, gates = _step_gradients(xp, cell, values, order, use_peephole)
            return (previous, gates @ recurrent), (gates,)

        zeros, sequences = xp.zeros_like(cell.cs_prev), (cs_prev, i, f, o, ci, co, cs_grad, h_grad)
        like = (xp.broadcast_to(cell.b, (*cs.shape[:2], len(cell.b))),)
        state_grads, (gates,) = steps.scan(step, (zeros, zeros), sequences, like, reverse=True)
        x_grad = steps.pad(_project(gates, cell.w[:features].T))
        operands = xp.concatenate([steps.select(cell.x), h_prev], axis=2)
        w_grad = xp.tensordot(operands, gates, ((0, 1), (0, 1)))
        peepholes = _peephole_gradients(xp, cell, gates, cs_prev, cs, order, use_peephole)
        outputs = x_grad, *state_grads, w_grad, *peepholes, gates.sum(axis=(0, 1))
        return _narrowed(outputs, inputs[0])

    return run


add_kernels(
    {"BlockLSTMGrad": _block_lstm_grad("icfo"), "BlockLSTMGradV2": _block_lstm_grad("ifco")}
)


def _check_gru(x: Array, h_prev: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array) -> None:
    require_rank(2, x=x, h_prev=h_prev)
    (batch, features), units = x.shape, h_prev.shape[1]
    require_shape((batch, units), h_prev=h_prev)
    require_shape((features + units, 2 * units), w_ru=w_ru)
    require_shape((features + units, units), w_c=w_c)
    require_shape((2 * units,), b_ru=b_ru)
    require_shape((units,), b_c=b_c)


@kernel("GRUBlockCell")
def gru_cell(xp: Namespace, *inputs: Array) -> _Arrays:
    """Gives the reset gate, the update gate, the candidate state and the new state."""
    _check_gru(*inputs)
    x, h_prev, w_ru, w_c, b_ru, b_c = inputs
    gates = _sigmoid(xp, xp.concatenate([x, h_prev], axis=1) @ w_ru + b_ru)
    r, u = gates[:, : len(b_c)], gates[:, len(b_c) :]
    c = xp.tanh(xp.concatenate([x, h_prev * r], axis=1) @ w_c + b_c)
    return r, u, c, u * (h_prev - c) + c


@kernel("GRUBlockCellGrad")
def gru_cell_grad(xp: Namespace, *inputs: Array) -> _Arrays:
    """Gives the gradients of x and h_prev, and of the candidate and gates before activation."""
    _check_gru(*inputs[:6])
    x, h_prev, w_ru, w_c, _, _, r, u, c, d_h = inputs
    require_shape(h_prev.shape, r=r, u=u, c=c, d_h=d_h)
    d_c = d_h * (1 - u) * (1 - c * c)
    x_by_c, d_hr = xp.split(d_c @ w_c.T, [x.shape[1]], axis=1)
    d_r, d_u = d_hr * h_prev * r * (1 - r), d_h * (h_prev - c) * u * (1 - u)
    d_gates = xp.concatenate([d_r, d_u], axis=1)
    x_by_gates, h_by_gates = xp.split(d_gates @ w_ru.T, [x.shape[1]], axis=1)
    return x_by_gates + x_by_c, h_by_gates + d_hr * r + d_h * u, d_c, d_gates
