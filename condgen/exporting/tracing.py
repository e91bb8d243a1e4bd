"""Turns a function of tensors into ONNX nodes by tracing it, and makes sure that they hold for other shapes."""

import io
import math
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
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
_CONVERSIONS = Tensor.__index__, Tensor.__int__, Tensor.item  # `len` calls the first on the traced size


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

    Every tensor has a row for each input. An axis may take any size if it differs between the two.
    Messages name the `owner`.
    """
    inputs, others = tensors_in(first), tensors_in(second)
    if [tensor.ndim for tensor in inputs] != [tensor.ndim for tensor in others]:
        raise Unexportable(owner, "its state holds other tensors from one step to the next. Keep them the same.")
    names = [f"input{index}" for index in range(len(inputs))]
    file: Any = io.BytesIO()
    axes = {
        name: {axis: f"{name}_{axis}" for axis in range(one.ndim) if one.size(axis) != other.size(axis)}
        for name, one, other in zip(names, inputs, others, strict=True)
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            # The newer exporter, torch.export, fixes a recurrent layer's length and refuses packed sequences.
            module, copies = _Flat(weights, function, first, second).eval(), tuple(map(torch.clone, inputs))
            torch.onnx.export(
                module, copies, file, input_names=names, dynamic_axes=axes, opset_version=OPSET, dynamo=False
            )
        session = open_session(file.getvalue())
    except CondgenError:
        raise
    except Exception as error:  # neither library's errors have a common base
        raise Unexportable(owner, f"{_first_line(error)} Use other operations there.") from error
    for arguments in (second, map_tensors(lambda tensor: tensor[:1], second)):  # one row is a size never seen
        given = dict(zip(names, tensors_in(arguments), strict=True))
        try:
            found = session.run(None, {node.name: given[node.name].numpy() for node in session.get_inputs()})
        except Exception as error:
            raise Unexportable(owner, f"its trace fails on inputs of another size. {_ADVICE}") from error
        if not all(map(_agree, found, tensors_in(function(*arguments)))):
            raise Unexportable(owner, f"its trace computes something else on other inputs. {_ADVICE}")
    return Traced(onnx.load_from_string(file.getvalue()).graph)


class _Flat(nn.Module):
    """A function of nested tensors as a module of plain ones, which stand for those of `first`."""

    def __init__(self, weights: nn.Module, function: Callable[..., Any], first: Any, second: Any) -> None:
        super().__init__()
        self.weights = weights
        self.rehearse = partial(function, *map_tensors(torch.clone, second))
        self.call = lambda tensors: function(*map_tensors(lambda _: next(tensors), first))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        torch._C._jit_set_onnx_log_enabled(False)  # the exporter has just set it, to print the whole trace if it fails
        with _Workarounds():  # any mode also keeps torch's attention off its fused kernel, which ONNX lacks
            with _Lengths() as rehearsal:
                self.rehearse()  # no output depends on it, so the exporter drops its nodes
            with _Lengths(rehearsal):
                return tuple(tensors_in(self.call(iter(tensors))))


class _Lengths(torch.overrides.TorchFunctionMode):
    """Traces `len(tensor)` like `tensor.size(0)`, though Python makes a plain number of it.

    A rehearsal on inputs of other sizes makes the same calls to torch. An integer argument that differs between the
    two as a length does, or as a multiple of one, or as one plus a constant, is computed from the traced size instead.
    """

    def __init__(self, rehearsal: "_Lengths | None" = None) -> None:
        super().__init__()
        self._is_rehearsal = rehearsal is None
        # For each function, the arguments and the result of each of the rehearsal's calls.
        self.calls: dict[Any, deque[tuple[Any, Any]]] = rehearsal.calls if rehearsal else defaultdict(deque)
        self._lengths: list[tuple[Tensor, int, int]] = []  # traced, here and in the rehearsal; the latest first

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        if self._is_rehearsal:
            self.calls[func].append((arguments, result := func(*args, **(kwargs or {}))))
            return result
        other_arguments, other_result = self.calls[func].popleft() if self.calls[func] else (None, None)
        args, kwargs = self._bind(arguments, other_arguments)
        result = func(*args, **kwargs)
        if func in _CONVERSIONS and type(result) is type(other_result) is int and result != other_result:
            self._lengths.insert(0, (args[0], result, other_result))
        return result

    def _bind(self, value: Any, other: Any) -> Any:
        """`value`, with traced sizes for the integers in it that follow from a length."""
        if type(value) is not type(other):
            return value
        if type(value) is int and value != other:
            same = (size for size, here, there in self._lengths if (here, there) == (value, other))
            multiples = (
                size * (value // here)
                for size, here, there in self._lengths
                if here and (value // here * here, value // here * there) == (value, other)
            )
            offset = (size + (value - here) for size, here, there in self._lengths if value - here == other - there)
            return next(chain(same, multiples, offset), value)
        if type(value) is slice:
            return slice(*map(self._bind, *((part.start, part.stop, part.step) for part in (value, other))))
        if type(value) is dict:
            return {key: self._bind(item, other.get(key)) for key, item in value.items()}
        if type(value) in (tuple, list, torch.Size) and len(value) == len(other):
            return (list if type(value) is list else tuple)(map(self._bind, value, other))
        return value


class _Workarounds(torch.overrides.TorchFunctionMode):
    """Rewrites common calls that the exporter gets wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, x = getattr(func, "__name__", ""), args[0] if args else None
        if name == "cumsum" and isinstance(x, Tensor) and x.dtype == torch.bool:
            args = x.long(), *args[1:]
        if name == "flatten" and isinstance(x, Tensor) and not x.numel():  # as of an empty cache: it would crash
            return _flatten_empty(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is Tensor.mT:
            return args[0].transpose(-2, -1)
        if name == "_nested_tensor_from_mask_left_aligned":  # a test for the fused kernel, which cannot be traced
            return False
        if name == "unflatten":  # it would fix the other axes at their present sizes
            return _unflatten(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= x.ndim
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _flatten_empty(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    sizes, end = list(x.shape), end_dim % x.ndim + 1
    return x.new_zeros(*sizes[:start_dim], math.prod(sizes[start_dim:end]), *sizes[end:])


def _agree(found: np.ndarray[Any, Any], expected: Tensor) -> bool:
    wanted = expected.float().numpy()
    if found.ndim == wanted.ndim == 3 and np.isneginf(found[..., wanted.shape[2] :]).all():
        found = found[..., : wanted.shape[2]]  # a decoder that copies leaves room for any number of unseen words
    scale = np.abs(wanted[np.abs(wanted) < 1e8]).max(initial=1)  # without masks
    return found.shape == wanted.shape and np.allclose(found, wanted, 1e-2, 1e-3 * scale, equal_nan=True)


def _first_line(error: Exception) -> str:
    return f"{str(error).strip().partition(chr(10))[0].partition(' Please ')[0][:300].rstrip('.')}."
