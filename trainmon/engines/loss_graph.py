"""This module reads the few autograd nodes between the loss and the model, before the backward frees them."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainmon.engines import private
from trainmon.engines.autograd import in_backward, is_transformed, next_node_number, node_number
from trainmon.engines.compiler import never_compile
from trainmon.engines.patches import Patches
from trainmon.schema import evidence
from trainmon.utils.signal_handlers import raise_if_from_handler

MAX_NODES = 64
_SHOWS_ROOTS = private.has("torch.autograd:_make_grads", "the loss, unless it is logged")
# An older torch does not say whether a tensor was saved through hooks. Nodes numbered below this may have been.
_SHOWS_HOOKS = hasattr(getattr(torch.autograd, "SavedTensor", None), "unpack_hook")
_hooked_until = [0]
# The search for weights walks the whole graph, up to this size.
MAX_WHOLE_NODES = 20_000

_CRITERIA = {
    **dict.fromkeys(("NllLoss", "NllLoss2D"), evidence.CROSS_ENTROPY),
    "BinaryCrossEntropy": evidence.BINARY_CROSS_ENTROPY,
    "BinaryCrossEntropyWithLogits": evidence.BINARY_WITH_LOGITS,
    **dict.fromkeys(("MseLoss", "HuberLoss", "SmoothL1Loss"), evidence.REGRESSION),
}
# These operations move or convert values, and leave their meaning as it is.
_VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Slice", "Select", "Index", "Alias"}
_VIEWS |= {"Clone", "ToCopy", "Permute", "Transpose", "T"}
# A mean of such operations on an (N, N) difference treats all pairs alike, which no pairwise loss does.
_ELEMENTWISE = {"Pow", "Abs", "Neg", "Mul", "Div", "Add", "Sub", "Sqrt", "Minimum", "ToCopy"}
_LAYERS = re.compile(r"[mM]m$|Matmul|Linear|Convolution|(Layer|Batch|Group|Rms)Norm|Embedding|Attention|Rnn")
_RAW = ("Addmm", "Mm", "Convolution")
_BOUNDS = {"Sigmoid": (0.0, 1.0), "Softmax": (0.0, 1.0), "Tanh": (-1.0, 1.0), "Relu": (0.0, math.inf)}
# Each pair of an operation and the operation that feeds it maps to a cause of `loss_misuse`.
_MISUSES = {
    ("LogSoftmax", "Softmax"): "softmax twice",
    ("Logsumexp", "Softmax"): "softmax twice",
    ("LogSoftmax", "Sigmoid"): "sigmoid before softmax",
    ("LogSoftmax", "Tanh"): "bounded logits",
    ("LogSoftmax", "Relu"): "bounded logits",
    ("BinaryCrossEntropyWithLogits", "Relu"): "bounded logits",
    **{("BinaryCrossEntropyWithLogits", fed): "sigmoid twice" for fed in ("Sigmoid", "Softmax")},
    **{(loss, fed): "no logarithm" for loss in ("NllLoss", "NllLoss2D", "KlDiv") for fed in ("Softmax", "Sigmoid")},
    **{(loss, fed): "raw logits" for loss in ("NllLoss", "NllLoss2D") for fed in _RAW},
}


class Term(NamedTuple):
    """A `Term` is one criterion in the loss. Its tensors are None if reading them would run a checkpoint again."""

    name: str
    prediction: torch.Tensor | None
    target: torch.Tensor | None
    ignore_index: int
    is_weighted: bool
    # The prediction comes from an activation whose values lie within these bounds.
    bounds: tuple[float, float] = -math.inf, math.inf


@dataclass
class LossGraph:
    """A `LossGraph` holds what the walk found. `schema.evidence` describes the fields."""

    terms: list[Term] = field(default_factory=list)
    misuses: dict[str, str] = field(default_factory=dict)
    has_other_terms: bool = False


class _Path(NamedTuple):
    """A `_Path` says what lies between the root and a node."""

    is_elementwise: bool = True
    is_negated: bool = False
    is_weighted: bool = False


def watch_roots(patches: Patches, on_root: Callable[[torch.Tensor | None], None]) -> None:
    """Call `on_root` before each outermost backward, with its root if that is one number, and else with None.

    `_make_grads` returns before the engine runs, so the patch adds no frame to a traceback from the backward.
    """

    def before(
        method: Callable[..., Any], roots: Sequence[Any], grads: Sequence[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not in_backward() and not is_transformed():
            is_plain = len(roots) == 1 and type(roots[0]) is torch.Tensor and not roots[0].is_nested
            on_root(roots[0] if is_plain and grads[0] is None and roots[0].numel() == 1 else None)
        return method(roots, grads, *args, **kwargs)

    if _SHOWS_ROOTS:
        patches.wrap(torch.autograd, "_make_grads", before)
    never_compile(before.__code__)
    if not _SHOWS_HOOKS:
        patches.after(torch.autograd.graph.saved_tensors_hooks, "__exit__", _note_hooks)


def _note_hooks(*_: Any) -> None:
    _hooked_until[0] = max(_hooked_until[0], next_node_number())


def read_graph(root: torch.Tensor) -> LossGraph:
    """Walk from `root` towards the model, and stop at each criterion and at the model's layers."""
    graph, seen = LossGraph(), set[Any]()
    pending: list[tuple[Any, _Path]] = [(root.grad_fn, _Path())] if root.grad_fn is not None else []
    while pending and len(seen) < MAX_NODES:
        node, path = pending.pop(0)
        if node in seen or (op := _op(node)) == "AccumulateGrad":
            continue
        seen.add(node)
        _check_feed(node, graph)
        if path.is_elementwise:
            _check_broadcast(node, graph)
        if op in _CRITERIA:
            _add_term(node, path, graph)
        elif _LAYERS.search(op) or hasattr(node, "_forward_cls") or op in ("LogSoftmax", "Softmax"):
            graph.has_other_terms = True
        else:
            is_single = math.prod(_shape(node)) == 1
            is_elementwise = path.is_elementwise and (op in _ELEMENTWISE or is_single)
            is_weighted = path.is_weighted or (op == "Mul" and not is_single)
            onward = _Path(is_elementwise, path.is_negated != (op == "Neg"), is_weighted)
            pending += [(source, onward) for source in _sources(node)]
    graph.has_other_terms |= bool(pending)
    if graph.has_other_terms or len(graph.terms) > 1:  # An adversarial term beside others is maximised on purpose.
        graph.misuses.pop("negated", None)
    return graph


def weights_under(root: torch.Tensor) -> Iterator[tuple[torch.Tensor, int]]:
    """Yield each parameter that a backward from `root` will reach, with the number of a node that uses it."""
    pending: list[Any] = [] if root.grad_fn is None else [root.grad_fn]
    seen = set(pending)
    while pending and len(seen) < MAX_WHOLE_NODES:
        for source in _sources(node := pending.pop()):
            if source not in seen:
                seen.add(source)
                pending.append(source)
                if isinstance(weight := getattr(source, "variable", None), torch.nn.Parameter):
                    yield weight, node._sequence_nr()


def _op(node: Any) -> str:
    """Return the name of a node's operation. `kl_div` has no node of its own, and shows as `a - b * input`."""
    op = re.sub(r"Backward\d*$", "", type(node).__name__)
    if op == "Sub" and node.next_functions[0][0] is None and _op(product := node.next_functions[1][0]) == "Mul":
        return "KlDiv" if product.next_functions[0][0] is None and len(_shape(node)) > 1 else op
    return op


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _shape(node: Any) -> tuple[int, ...]:
    """Return the shape of the tensor that a node's operation made, or () for a nested tensor."""
    described = node._input_metadata
    return tuple(described[0].shape) if described and not described[0].is_nested_tensor else ()


def _behind_views(node: Any) -> Any:
    while _op(node) in _VIEWS and _sources(node):
        node = _sources(node)[0]
    return node


def _saved(node: Any, name: str) -> torch.Tensor | None:
    # Unpacking what a checkpoint has saved would run its forward again.
    saved = getattr(node, f"_raw_saved_{name}")
    if saved.unpack_hook is not None if _SHOWS_HOOKS else node_number(node) < _hooked_until[0]:
        return None
    try:
        tensor = getattr(node, f"_saved_{name}")
    except RuntimeError as error:  # The tensor was freed or changed in place, which the backward itself will report.
        raise_if_from_handler(error)
        return None
    return tensor if type(tensor) is torch.Tensor and not (tensor.is_nested or tensor.is_meta) else None


def _signed(number: int) -> int:
    """Undo the conversion of a saved integer to an unsigned one."""
    return number - 2**64 if number >= 2**63 else number


def _check_feed(node: Any, graph: LossGraph) -> None:
    op = _op(node)
    if op in ("Softmax", "LogSoftmax") and (shape := _shape(node)) and shape[_signed(node._saved_dim)] == 1:
        graph.misuses["one class"] = str(shape)
    for source in _sources(_sources(node)[0] if op == "KlDiv" else node)[:1]:
        if cause := _MISUSES.get((op, _op(_behind_views(source)))):
            graph.misuses[cause] = str(_shape(source))


def _check_broadcast(node: Any, graph: LossGraph) -> None:
    """Note an operation that makes (N, N) values of N predictions, unless the loop has added an axis for that."""
    op, sources = _op(node), _sources(node)
    if _CRITERIA.get(op) == evidence.REGRESSION or op == "Sub":
        expanded = [source for source in sources if _op(source) == "Expand"]
        node, sources = (expanded[0], _sources(expanded[0])) if expanded else (node, sources)
    if _op(node) not in ("Expand", "Sub", "Mul") or not sources:
        return
    sizes = [size for size in _shape(node) if size > 1]
    is_pairwise = len(sources) > 1 and _behind_views(sources[0]) is _behind_views(sources[1])
    is_meant = is_pairwise or (_op(node) != "Expand" and any(_op(source) == "Unsqueeze" for source in sources))
    if (
        len(sizes) == 2
        and not is_meant
        and {math.prod(_shape(source)) for source in sources} == set(sizes) == {sizes[0]}
    ):
        graph.misuses["broadcast"] = f"{_shape(sources[0])} into {_shape(node)}"


def _add_term(node: Any, path: _Path, graph: LossGraph) -> None:
    name, source = _CRITERIA[_op(node)], _sources(node)[0]
    fed = _behind_views(source)
    if _op(fed) == "Log":
        fed = _behind_views(_sources(fed)[0])
    if _op(fed) in ("Softmax", "LogSoftmax"):
        _check_feed(fed, graph)
        is_flat = len(shape := _shape(fed)) == 2 and shape[0] != shape[1] and shape == _shape(source)
        if is_flat and _signed(fed._saved_dim) in (0, -2) and shape[0] > 1:
            graph.misuses["over the batch"] = str(shape)
    if path.is_negated and not _shape(node):
        graph.misuses["negated"] = ""
    # Q-learning regresses the value of the chosen action on a target that moves with the model.
    graph.has_other_terms |= _op(fed) == "Gather"
    if name == evidence.REGRESSION and _op(fed) == "Gather" and len(_sources(node)) > 1:
        graph.misuses["moving target"] = ""
    if name != evidence.REGRESSION and node.next_functions[0][0] is None:
        graph.misuses["swapped"] = ""
        return
    ignore_index = _signed(getattr(node, "_saved_ignore_index", 0))
    term = Term(name, _saved(node, "self"), _saved(node, "target"), ignore_index, path.is_weighted)
    is_bounded = name == evidence.REGRESSION and node.next_functions[0][0] is not None and _op(fed) in _BOUNDS
    graph.terms.append(term._replace(bounds=_BOUNDS[_op(fed)]) if is_bounded else term)
