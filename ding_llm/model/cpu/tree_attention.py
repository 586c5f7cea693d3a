"""Training's attention through tree_attention.c. torch's kernel would take most of a step on long prompts."""

import math
from ctypes import byref, c_float, c_long, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.model.attention import Attend, Settings
from ding_llm.model.autograd import refuse_create_graph
from ding_llm.model.image_marks import has_images
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.tree_attention import tree_attend

from .c_build import build, struct, vector_lanes

_SOURCE = Path(__file__).with_suffix(".c")
_HEAD_SIZES = (64, 128, 256)
# Copies of the keys' gradients. More would keep more threads busy, and take longer to add up.
_MAX_PARTS = 8
_Call = struct(
    **dict.fromkeys(["queries", "keys", "heads", "kv_heads", "window", "threads", "parts"], c_long),
    scale=c_float,
    **dict.fromkeys(["end", "positions", "query", "key", "value", "output", "log_totals"], c_void_p),
    **dict.fromkeys(["d_output", "d_query", "d_key", "d_value"], c_void_p),
)


def tree_attend_in_c(tree: PrefixTree, start: int, device: torch.device) -> Attend:
    """Does what `tree_attend` does, and leaves to it the dtypes, head sizes and settings that the C code lacks."""
    nodes = _nodes(tree)
    reference = cache(lambda: tree_attend(tree, start, device))
    with_images = has_images(tree.tokens)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
        head_size, mask = query.shape[2], settings.mask
        in_fp32 = query.is_cpu and query.dtype == key.dtype == value.dtype == torch.float32
        is_plain = settings.has_plain_softmax and not mask.chunk and not (mask.whole_images and with_images)
        if not (in_fp32 and is_plain and _serves(head_size)):
            return reference()(layer, query, key, value, settings)
        assert key.shape == value.shape == (len(tree), key.shape[1], head_size) and len(query) == len(tree) - start
        inputs = query.contiguous(), key.contiguous(), value.contiguous()
        return _Attention.apply(*inputs, nodes, settings.scale or head_size**-0.5, mask.window)

    return attend


@cache
def _serves(head_size: int) -> bool:
    """Builds and tries the C code for this head size, and says whether it may be used."""
    if head_size not in _HEAD_SIZES or not vector_lanes() or not _library(head_size):
        return False
    passed = _passes_trial(head_size)
    if not passed:
        logger.warning("%s failed its trial, so training on this CPU is slower.", _SOURCE.name)
    return passed


def _nodes(tree: PrefixTree) -> Tensor:
    return torch.from_numpy(np.stack([tree.end, tree.positions]).astype(np.int32))


def _library(head_size: int) -> Any:
    return build(_SOURCE, LANES=vector_lanes(), HEAD_SIZE=head_size)


@torch.inference_mode(False)
@torch.enable_grad()
def _passes_trial(head_size: int) -> bool:
    """Compares output and gradients with the reference, to guard against a compiler that we have not tried."""
    tree = PrefixTree([np.arange(80), np.arange(80) % 70])
    scale = head_size**-0.5
    numbers = torch.randn(4, len(tree), 2, head_size, generator=torch.Generator(), device="cpu", dtype=torch.float32)
    query, key, value, grad = numbers.requires_grad_()

    def with_gradients(output: Tensor) -> Tensor:
        return torch.stack([output, *torch.autograd.grad(output, (query, key, value), grad)])

    expected = with_gradients(tree_attend(tree, 0, numbers.device)(0, query, key, value, Settings(scale)))
    actual = with_gradients(_Attention.apply(query, key, value, _nodes(tree), scale, None))
    return torch.allclose(actual, expected, atol=1e-4)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, nodes: Tensor, scale: float, window: int | None
    ) -> Tensor:
        output = torch.empty_like(query)
        log_sum_exp = query.new_empty(query.shape[:2])
        call = _call(nodes, scale, window, query, key, value, output, log_sum_exp)
        _library(query.shape[2]).forward(byref(call))
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        ctx.settings = nodes, scale, window
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        tensors = [tensor.contiguous() for tensor in (*ctx.saved_tensors, grad)]
        query, key = tensors[:2]
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(threads, key.shape[1]), _MAX_PARTS)
        d_query = torch.empty_like(query)
        d_key, d_value = key.new_zeros(2, parts, *key.shape)
        call = _call(*ctx.settings, *tensors, d_query, d_key, d_value, parts=parts)
        _library(query.shape[2]).backward(byref(call))
        return d_query, d_key.sum(0), d_value.sum(0), None, None, None


def _call(nodes: Tensor, scale: float, window: int | None, *tensors: Tensor, parts: int = 0) -> Any:
    """The C code's argument. `tensors` are in the order of `_Call`, from the query on."""
    queries, heads, _ = tensors[0].shape
    keys, kv_heads, _ = tensors[1].shape
    sizes = queries, keys, heads, kv_heads, min(window or keys, keys), torch.get_num_threads(), parts
    return _Call(*sizes, scale, *(tensor.data_ptr() for tensor in (*nodes, *tensors)))
