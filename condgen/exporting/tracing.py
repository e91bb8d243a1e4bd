"""Turns a function of tensors into ONNX nodes by tracing it, and makes sure that they hold for other shapes."""

import builtins
import io
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from condgen.errors import CondgenError, Unexportable
from condgen.exporting.graph import OPSET, Graph, Value
from condgen.inference.onnx_backend import open_session
from condgen.interfaces.language_model import map_tensors

_ADVICE = "Take sizes from x.size(), and turn no size or tensor into a Python number, condition or loop."


@dataclass(frozen=True)
class Traced:
    """A function as ONNX nodes. Its inputs and outputs are the tensors of its arguments and results, in order."""

    nodes: onnx.GraphProto

    def __call__(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        return graph.inline(self.nodes, {f"input{index}": value for index, value in enumerate(inputs)})

    def take_transposed(self, index: int) -> list[int] | None:
        """If an input is only ever transposed, as keys are, leaves that to the caller and returns the order of axes."""
        readers = [node for node in self.nodes.node if f"input{index}" in node.input]
        if [node.op_type for node in readers] != ["Transpose"] or (order := list(readers[0].attribute[0].ints))[0]:
            return None
        readers[0].op_type = "Identity"
        return order


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return found


def trace(owner: object, weights: nn.Module, function: Callable[..., Any], first: Any, second: Any) -> Traced:
    """Traces `function(*first)`, whose `weights` become constants, and checks the result on `second`.

    An axis may take any size if it differs between the two. Messages name the `owner`.
    """
    inputs, others = tensors_in(first), tensors_in(second)
    if [each.ndim for each in inputs] != [each.ndim for each in others]:
        raise Unexportable(owner, "its state holds other tensors from one step to the next. Keep them the same.")
    names = [f"input{index}" for index in range(len(inputs))]
    file: Any = io.BytesIO()
    axes = {
        name: {axis: f"{name}_{axis}" for axis in range(one.ndim) if one.size(axis) != other.size(axis)}
        for name, one, other in zip(names, inputs, others, strict=True)
    }
    try:
        with _tracing():
            # The newer exporter, torch.export, fixes a recurrent layer's length and refuses packed sequences.
            module, copies = _Flat(weights, function, first).eval(), tuple(each.clone() for each in inputs)
            torch.onnx.export(
                module, copies, file, input_names=names, dynamic_axes=axes, opset_version=OPSET, dynamo=False
            )
        session = open_session(file.getvalue())
    except CondgenError:
        raise
    except Exception as error:  # neither library's errors have a common base
        raise Unexportable(owner, f"{_first_line(error)} Use other operations there.") from error
    given = dict(zip(names, others, strict=True))
    try:
        found = session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})
    except Exception as error:
        raise Unexportable(owner, f"its trace fails on inputs of another size. {_ADVICE}") from error
    if not all(map(_agree, found, tensors_in(function(*second)))):
        raise Unexportable(owner, f"its trace computes something else on other inputs. {_ADVICE}")
    return Traced(onnx.load_from_string(file.getvalue()).graph)


class _Flat(nn.Module):
    """A function of nested tensors as a module of plain ones."""

    def __init__(self, weights: nn.Module, function: Callable[..., Any], arguments: Any) -> None:
        super().__init__()
        self.weights, self.call = weights, lambda tensors: function(*map_tensors(lambda _: next(tensors), arguments))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _Workarounds():
            return tuple(tensors_in(self.call(iter(tensors))))


class _Workarounds(torch.overrides.TorchFunctionMode):
    """For common calls that the exporter gets wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, x = getattr(func, "__name__", ""), args[0] if args else None
        if name == "cumsum" and isinstance(x, Tensor) and x.dtype == torch.bool:
            args = x.long(), *args[1:]
        if name == "flatten" and isinstance(x, Tensor) and not x.numel():  # as of an empty cache: it would crash
            return _flatten_empty(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is Tensor.mT:
            return args[0].transpose(-2, -1)
        if name == "unflatten":  # it would fix the other axes at their present sizes
            return _unflatten(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= x.ndim
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _flatten_empty(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    sizes, end = list(x.shape), end_dim % x.ndim + 1
    return x.new_zeros(*sizes[:start_dim], math.prod(sizes[start_dim:end]), *sizes[end:])


@contextmanager
def _tracing() -> Iterator[None]:
    """Inside, `len(tensor)` is traced like `tensor.size(0)`, where Python would make it a constant."""
    length, fast_path = builtins.len, torch.backends.mha.get_fastpath_enabled()

    def traced_length(value: Any) -> Any:
        return value.size(0) if isinstance(value, Tensor) and torch.jit.is_tracing() else length(value)

    builtins.len = traced_length
    torch.backends.mha.set_fastpath_enabled(False)  # a fused kernel, which ONNX lacks
    try:
        with warnings.catch_warnings(action="ignore"), _without_graph_dumps():
            yield
    finally:
        builtins.len = length
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextmanager
def _without_graph_dumps() -> Iterator[None]:
    """The exporter prints the whole trace when it fails."""
    log, torch._C._jit_onnx_log = torch._C._jit_onnx_log, lambda *parts: logging.getLogger("condgen").debug(parts)
    try:
        yield
    finally:
        torch._C._jit_onnx_log = log


def _agree(found: np.ndarray[Any, Any], expected: Tensor) -> bool:
    wanted = expected.float().numpy()
    if found.ndim == wanted.ndim == 3 and np.isneginf(found[..., wanted.shape[2] :]).all():
        found = found[..., : wanted.shape[2]]  # a decoder that copies leaves room for any number of unseen words
    scale = np.abs(wanted[np.abs(wanted) < 1e8]).max(initial=1)  # without masks
    return found.shape == wanted.shape and np.allclose(found, wanted, 1e-2, 1e-3 * scale, equal_nan=True)


def _first_line(error: Exception) -> str:
    return f"{str(error).strip().partition(chr(10))[0].partition(' Please ')[0][:300].rstrip('.')}."
