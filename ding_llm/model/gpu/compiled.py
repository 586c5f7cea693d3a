"""`torch.compile` for functions whose number of tokens changes from call to call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch import Tensor, nn

BACKEND = "inductor"
_DYNAMO_SETTINGS: dict[str, Any] = {
    # Layers differ in windows, roles and whether they record gradients, and each kind is compiled once.
    "recompile_limit": 64,
    "specialize_float": True,
    # A hook that is added to a layer later has to run.
    "skip_nnmodule_hook_guards": False,
    # Sharded layers differ from each other as others do.
    "skip_fsdp_guards": False,
}
_strict = ContextVar("strict", default=False)


@contextmanager
def raising_errors() -> Iterator[None]:
    """Makes a failure to compile raise. Outside this block, torch warns and runs that function as it is."""
    token = _strict.set(True)
    try:
        yield
    finally:
        _strict.reset(token)


def call_compiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the compiled version of `function`. The compiler's settings hold only for this call."""
    # Duck shapes would tie the number of tokens to any other size that it happens to equal in the first call.
    with (
        torch._dynamo.config.patch(**_DYNAMO_SETTINGS, suppress_errors=not _strict.get()),  # noqa: SLF001
        torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]  # noqa: SLF001
    ):
        return _compiled(function, BACKEND)(*args, **kwargs)


def call_compiled_layer(layer: nn.Module, *args: Any, ding_attend: Callable[..., Tensor], **kwargs: Any) -> Any:
    """Runs a decoder layer compiled, but for its attention. Layers of one kind share the compiled code."""
    return call_compiled(type(layer).forward, layer, *args, ding_attend=Uncompiled(ding_attend), **kwargs)


@cache
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    # That fusion depends on the number of tokens, so it would compile again at its thresholds.
    options: Any = {"triton.mix_order_reduction": False} if backend == "inductor" else None
    return torch.compile(function, dynamic=True, backend=backend, options=options)


class Uncompiled:
    """Carries a function through compiled code, which then depends on this type and not on the function."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Tensor:
        return self._function(*args)
