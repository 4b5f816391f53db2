"""Patches a Hugging Face model to use the fused loss, without copying its `forward`.

A wrapper around `forward` opens a `LabeledCall`. Hooks alone are not enough, because PEFT calls
`forward` directly. Pickles of format 2 lack the wrapper, and another library may replace or remove
it; a pair of hooks then opens the call instead.
"""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..functional import checks
from ..runtime.torch_private import REPLICATE, is_exporting
from .steps import LossOptions
from .unlabeled import UnlabeledCall
from .weak_method import WeakMethod

if TYPE_CHECKING:
    from .call import LabeledCall
    from .token_stats import TokenStatsRecorder

_OPEN_CALL = "_fused_softmax_call"
_PROCESSOR_GETTER = "_get_logits_processor"


@dataclasses.dataclass
class PatchState:
    """Stored in pickles by field name. Each field that format 1 lacks needs a default."""

    replaced: Callable[..., Any] | None  # a `forward` that another library had put on the instance
    labels_position: int
    active: bool = True
    evaluation: bool = False
    options: LossOptions = LossOptions()  # noqa: RUF009
    hooks: tuple[RemovableHandle, ...] = ()
    warned: frozenset[str] = frozenset()


def patch[Model: nn.Module](
    model: Model,
    *,
    evaluation: bool = False,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    sampling: bool = False,
) -> Model:
    """Makes a Hugging Face language model compute its loss without materializing the logits.

    A call in training mode with ``labels`` returns the original loss, and its ``logits`` are
    ``None``. Passing ``skip_logits=True`` or ``False`` to the model overrides that for one call.
    Passing ``token_stats=True``, or a dict with the keys ``temperature``, ``entropy`` and
    ``argmax``, adds a :class:`TokenStats` in the labels' shape to the output, in either mode.
    Patching a model again replaces its options.

    Args:
        model (nn.Module): a transformers model with a language-model head, or a PEFT, DDP or
            ``torch.compile`` wrapper of one. It is modified in place.
        evaluation (bool, optional): also skips the logits in evaluation mode, unless a ``Trainer``
            is collecting predictions. Default: ``False``
        label_smoothing (float, optional): label smoothing in ``[0, 1]``, applied in training mode
            only. Default: ``0.0``
        z_loss (float, optional): coefficient of each token's squared logsumexp, added to the loss
            in training mode only. Default: ``0.0``
        sampling (bool, optional): makes ``model.generate(do_sample=True)`` filter and draw with
            :func:`sample`, in place of transformers' temperature, top-k, top-p and min-p warpers.
            Default: ``False``

    Returns:
        ``model``.

    Example::

        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = fs.patch(GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1)))
        >>> tokens = torch.tensor([[5, 3, 8, 2]])
        >>> output = model(tokens, labels=tokens)
        >>> output.loss.backward()
        >>> output.logits is None
        True
        >>> model(tokens, labels=tokens, token_stats=True).token_stats.log_probs.shape
        torch.Size([1, 4])
    """
    target = _get_language_model(model)
    options = LossOptions(*checks.check_loss_options("mean", label_smoothing, z_loss))
    if not isinstance(target.get_output_embeddings(), nn.Module):
        raise ValueError(f"cannot patch {type(target).__name__}: it has no language-model head")
    position = _get_labels_position(type(target))
    if position is None:
        raise ValueError(f"cannot patch {type(target).__name__}: its forward takes no labels")
    if sampling and not hasattr(target, _PROCESSOR_GETTER):
        raise ValueError(f"sampling=True requires generate, which {type(target).__name__} lacks")
    if sampling and not isinstance(vars(target).get(_PROCESSOR_GETTER), WeakMethod | None):
        raise ValueError(f"sampling=True would replace this model's own {_PROCESSOR_GETTER}")

    state = vars(target).get("_fused_softmax")
    if state is None or _has_original_forward(target):
        state = state or PatchState(None, position)
        state.replaced = None if _has_original_forward(target) else target.forward
        target._fused_softmax = state
        target.forward = _bind_forward(target)
    setattr(target, REPLICATE, WeakMethod(_get_replicate_function, target))
    _set_sampling(target, sampling)
    state.active, state.evaluation, state.options = True, bool(evaluation), options
    state.hooks = state.hooks or (
        target.register_forward_pre_hook(_before_forward, with_kwargs=True),
        target.register_forward_hook(_after_forward, prepend=True, always_call=True),
    )
    return model


def unpatch[Model: nn.Module](model: Model) -> Model:
    """Reverts :func:`patch`. A model that is not patched is left unchanged.

    Args:
        model (nn.Module): a transformers model, or a wrapper of one. It is modified in place.

    Returns:
        ``model``.

    Example::

        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = fs.patch(GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1)))
        >>> tokens = torch.tensor([[5, 3, 8, 2]])
        >>> fs.unpatch(model)(tokens, labels=tokens).logits.shape
        torch.Size([1, 4, 50257])
    """
    target = _get_language_model(model)
    state = vars(target).get("_fused_softmax")
    if state is None:
        return model
    for hook in state.hooks:
        hook.remove()
    state.active, state.hooks = False, ()
    _set_sampling(target, False)
    if _is_outermost(target) or _has_original_forward(target):
        replaced = state.replaced if _is_outermost(target) else None
        for name in "forward", "_fused_softmax", REPLICATE:
            vars(target).pop(name, None)
        if replaced is not None:
            target.forward = replaced
    # Otherwise another library has wrapped our wrapper, which stays and forwards every call.
    return model


def _set_sampling(model: Any, sampling: bool) -> None:
    if sampling:
        from .sampling import make_processor_getter

        setattr(model, _PROCESSOR_GETTER, WeakMethod(make_processor_getter, model))
    elif isinstance(vars(model).get(_PROCESSOR_GETTER), WeakMethod):
        delattr(model, _PROCESSOR_GETTER)


def _get_language_model(wrapper: nn.Module) -> Any:
    """Returns the transformers model inside any PEFT, DDP and torch.compile wrappers."""
    from transformers import PreTrainedModel

    modules = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
    model = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if model is None:
        raise TypeError(f"model must be a transformers model, got {type(wrapper).__name__}")
    return model


def _get_labels_position(model_class: type) -> int | None:
    """Returns the index of `labels` in `forward`, or in a parent's that receives `**kwargs`."""
    for base in model_class.__mro__:
        if "forward" in vars(base):
            parameters = inspect.signature(vars(base)["forward"]).parameters
            if "labels" in parameters:
                return list(parameters).index("labels") - 1
            if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
                break
    return None


def _has_original_forward(model: Any) -> bool:
    return getattr(model.forward, "__func__", None) is type(model).forward


def _is_outermost(model: Any) -> bool:
    return getattr(model.forward, "fused_softmax", None) is getattr(model.forward, "__func__", 0)


def _bind_forward(model: Any) -> Callable[..., Any]:
    if "_original_forward" not in vars(model):
        return WeakMethod(_make_forward, model)
    # Accelerate unwraps along `__wrapped__` to its end, so that must lead to its own wrapper.
    # That wrapper already refers to the model, so a weak reference would free nothing.
    forward = _make_forward(model)
    vars(forward).update(__wrapped__=model.forward)
    return MethodType(forward, model)


def _make_forward(model: Any) -> Callable[..., Any]:
    # Dynamo cannot trace `_run_patched_forward`, but compiles the original `forward` inside it.
    untraced = torch.compiler.disable(_run_patched_forward, recursive=False)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_passthrough(self, args, kwargs):
            return _call_original(self, args, kwargs)
        # torch.export rejects a non-recursive `torch.compiler.disable`.
        return (_run_patched_forward if is_exporting() else untraced)(self, *args, **kwargs)

    # `functools.wraps` copies `fused_softmax` to outer wrappers. Trainer reads the signature.
    signature = inspect.signature(type(model).forward)
    vars(forward).update(__signature__=signature, fused_softmax=forward)
    return forward


def _get_labels(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    position = model._fused_softmax.labels_position
    return args[position] if len(args) > position else kwargs.get("labels")


def _is_passthrough(model: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call runs unpatched. Dynamo must trace this without a graph break."""
    if "skip_logits" in kwargs or "token_stats" in kwargs:
        return False
    state = model._fused_softmax
    if _get_labels(model, args, kwargs) is None:
        if is_exporting() or not (model.training and torch.is_grad_enabled()):
            return True
        return torch.compiler.is_compiling() and not any(state.options)
    if is_exporting():  # an exported program has only PyTorch's operators, so nothing is fused
        return not (model.training and any(state.options))
    return not (model.training or state.evaluation)


def _call_original(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    replaced = model._fused_softmax.replaced
    if replaced is None:
        return type(model).forward(model, *args, **kwargs)
    return replaced(*args, **kwargs)


def _run_patched_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    if not model._fused_softmax.active or _OPEN_CALL in vars(model):
        return _call_original(model, args, kwargs)
    arguments = list(args)
    open_call, finish_call = _open_call, _finish_call
    if not is_exporting():  # or Dynamo would compile this bookkeeping, and warn about it
        open_call, finish_call = map(torch.compiler.disable, (open_call, finish_call))
    if (call := open_call(model, arguments, kwargs)) is None:
        return _call_original(model, args, kwargs)
    try:
        return finish_call(model, call, _call_original(model, arguments, kwargs))
    finally:
        call.close()


def _before_forward(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if hasattr(model, _OPEN_CALL) and not hasattr(model.forward, "fused_softmax"):
        _close_call(model)  # a KeyboardInterrupt left the previous call open
    if _is_passthrough(model, args, kwargs) or hasattr(model.forward, "fused_softmax"):
        return None
    return torch.compiler.disable(_open_call_from_hook)(model, list(args), kwargs)


def _open_call_from_hook(model: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    vars(model)[_OPEN_CALL] = _open_call(model, args, kwargs)
    return tuple(args), kwargs


def _after_forward(model: Any, args: Any, output: Any) -> Any:
    if not hasattr(model, _OPEN_CALL):
        return None
    try:
        call = vars(model)[_OPEN_CALL]
        return None if call is None or output is None else _finish_call(model, call, output)
    finally:
        _close_call(model)


def _close_call(model: Any) -> None:
    if call := vars(model).pop(_OPEN_CALL, None):
        call.close()


def _open_call(
    model: Any, args: list[Any], kwargs: dict[str, Any]
) -> "LabeledCall | UnlabeledCall | None":
    """Updates `args` and `kwargs` for the original `forward`. None means an unpatched call."""
    from .call import LabeledCall

    state, skip_logits = model._fused_softmax, kwargs.pop("skip_logits", None)
    request, recorder = kwargs.pop("token_stats", None), None
    if request is not None and request is not False:
        if is_exporting():
            raise RuntimeError("cannot compute token_stats under torch.export")
        recorder = torch.compiler.disable(_track_labels)(model, request, args, kwargs)
    if _get_labels(model, args, kwargs) is None:
        if skip_logits:
            raise ValueError("skip_logits=True requires labels, got labels=None")
        is_training = model.training and torch.is_grad_enabled()
        return UnlabeledCall(state.options) if skip_logits is None and is_training else None
    if skip_logits is None:
        skip_logits = model.training or recorder is not None or _should_fuse_evaluation(state)
    options = state.options if model.training else LossOptions()
    if is_exporting():
        if any(options):
            raise RuntimeError(
                "cannot apply label_smoothing or z_loss under torch.export: export the model "
                "without labels, or in evaluation mode"
            )
        return None
    if skip_logits or any(options) or recorder is not None:
        return LabeledCall(model, skip_logits, options, recorder)
    return None


def _track_labels(
    model: Any, request: Any, args: list[Any], kwargs: dict[str, Any]
) -> "TokenStatsRecorder":
    """Replaces the labels that the loss will use: `shift_labels` if given, otherwise `labels`."""
    from .token_stats import TokenStatsRecorder  # imports Dynamo, which is slow

    labels, position = _get_labels(model, args, kwargs), model._fused_softmax.labels_position
    container: Any = args if len(args) > position else kwargs
    key = position if container is args else "labels"
    if labels is not None and kwargs.get("shift_labels") is not None:
        container, key, labels = kwargs, "shift_labels", kwargs["shift_labels"]
    recorder = TokenStatsRecorder(request, labels)
    container[key] = recorder.make_tracked_labels()
    return recorder


def _should_fuse_evaluation(state: PatchState) -> bool:
    from .trainer import is_collecting_predictions

    return state.evaluation and not is_collecting_predictions()


def _finish_call(model: Any, call: "LabeledCall | UnlabeledCall", output: Any) -> Any:
    output, reason = call.finish(output)
    if reason:
        _warn_once(model, reason)
    return output


def _warn_once(model: Any, reason: str) -> None:
    state = model._fused_softmax
    if model.training and torch.is_grad_enabled() and reason not in state.warned:
        state.warned |= {reason}
        message = (
            f"the patched {type(model).__name__} materializes its logits in training: {reason}"
        )
        warnings.warn(message, stacklevel=1)


def _get_replicate_function(model: Any) -> Callable[..., Any]:
    return _replicate_for_data_parallel


def _replicate_for_data_parallel(model: Any) -> Any:
    """Without this, each `nn.DataParallel` replica would call the source model's `forward`."""
    replica = getattr(type(model), REPLICATE)(model)
    # The replica runs on another thread, whose stack has no `Trainer`.
    if model._fused_softmax.evaluation and not _should_fuse_evaluation(model._fused_softmax):
        replica._fused_softmax = dataclasses.replace(model._fused_softmax, evaluation=False)
    if _is_outermost(model):
        replica.forward = _bind_forward(replica)
    return replica
