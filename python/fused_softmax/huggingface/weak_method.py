"""A bound method that a model can store as its own attribute without a reference cycle."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any


class WeakMethod:
    """`MethodType(make_function(model), model)`, with a weak reference to `model`.

    Pickles store the name of `make_function`, and call it again before the model has any state.
    """

    # `functools.wraps` copies `__dict__` to other libraries' wrappers. It must not copy these.
    __slots__ = ("__dict__", "__func__", "__weakref__", "_make_function", "_model_reference")

    def __init__(self, make_function: Callable[[Any], Callable[..., Any]], model: Any) -> None:
        self._make_function, self._model_reference = make_function, weakref.ref(model)
        self.__func__ = function = make_function(model)
        signature = inspect.signature(function)
        vars(self).update(
            vars(function),
            __name__=function.__name__,
            __qualname__=function.__qualname__,
            __signature__=signature.replace(parameters=list(signature.parameters.values())[1:]),
        )

    @property
    def __self__(self) -> Any:
        model = self._model_reference()
        if model is None:
            raise ReferenceError(
                "the patched model has been freed, and its forward does not keep it alive: "
                "keep a reference to the model"
            )
        return model

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it from a module's `forward`."""
        return self.__func__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """`copy.deepcopy` uses it too, so a model's copy has a method bound to that copy."""
        return WeakMethod, (self._make_function, self.__self__)
