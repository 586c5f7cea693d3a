"""Short comparisons of the GPU's parts with the reference path, at the model's own shapes and on its device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ding_llm.model.attention import Mask, Settings
from ding_llm.model.head import logprobs_of_logits
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.rows import Row
from ding_llm.model.shapes import AttentionShape, Shapes
from ding_llm.model.tree_attention import tree_attend
from ding_llm.model.upload import upload

from .row_head import RowHead, finished_logits

# The relative error that rounding alone stays under, in one operation.
ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.02}
# Tokens in a branch of a check's tree. On a CPU the kernels are interpreted, which is slow.
_BRANCH = {"cpu": 4, "cuda": 150}
# The compiler tunes its kernels for the first size that it sees.
_TYPICAL_TOKENS = 2048


class Mismatch(Exception):
    """A part ran, and gave other numbers than the reference."""


def check_tree_attention(model: LanguageModel) -> None:
    """Checks outputs and gradients for each size of layer, with the default settings and with the model's kind."""
    for shape in _attention_shapes(model):
        _check_tree_attention(model, shape)


def _check_tree_attention(model: LanguageModel, shape: AttentionShape) -> None:
    from .tree_attention import tree_attend_in_triton

    tree = PrefixTree(branches(model))
    start = 2
    settings = _settings(model, shape)
    sinks = [] if settings.sinks is None else [settings.sinks.requires_grad_()]
    query, d_out = _random(model, 2, len(tree) - start, shape.heads, shape.head_size)
    key, value = _random(model, 2, len(tree), shape.kv_heads, shape.head_size)

    def results(make_attend: Callable[..., Callable[..., Tensor]], dtype: torch.dtype) -> list[Tensor]:
        attend = make_attend(tree, start, model.device)
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in (query, key, value)]
        with torch.enable_grad():
            outputs = [attend(0, *inputs, Settings()), attend(0, *inputs, settings)]
            return [*outputs, *torch.autograd.grad(outputs, inputs + sinks, [d_out.to(dtype)] * 2)]

    expected = results(tree_attend, torch.float32)
    _compare(results(tree_attend_in_triton, model.compute_dtype), expected, ROUNDING[model.compute_dtype])


def check_paged_attention(model: LanguageModel) -> None:
    """Checks decoding and prefill, which both read a cache: with few rows, whose keys are split, and with many."""
    for shape in _attention_shapes(model):
        _check_paged_attention(model, shape)


def _check_paged_attention(model: LanguageModel, shape: AttentionShape) -> None:
    from .paged_attention import addresses_of, paged_attention
    from .tree_attention import TreePlan, attend_to_cache

    device = model.device
    tree = PrefixTree(branches(model))
    settings = _settings(model, shape)
    query = _random(model, len(tree), shape.heads, shape.head_size)
    key, value = _random(model, 2, len(tree), shape.kv_heads, shape.head_size)
    expected = tree_attend(tree, 0, device)(0, query.float(), key.float(), value.float(), settings)
    slots = np.random.default_rng(0).permutation(len(tree))
    cache = torch.stack([key, value], 1)[model.tensor(slots.argsort())]
    plan = TreePlan(tree, np.arange(len(tree)), device)
    prefilled = attend_to_cache(plan, query, cache, upload(slots, device, torch.int32), settings)
    _compare([prefilled], [expected], ROUNDING[model.compute_dtype])

    path = tree.paths[-1]
    for positions in (np.array([len(path) - 1, 0]), np.arange(len(path))):
        table = upload(np.tile(slots[path], (len(positions), 1)), device, torch.int32)
        addresses = model.tensor(addresses_of(table, [cache]))
        nodes = model.tensor(path[positions])
        lengths = upload(positions, device, torch.int32)
        decoded = paged_attention(addresses, lengths, 0, query[nodes], key[nodes], value[nodes], settings)
        _compare([decoded], [expected[nodes]], ROUNDING[model.compute_dtype])


def _attention_shapes(model: LanguageModel) -> list[AttentionShape]:
    return sorted(set(Shapes.of(model.config).cached.values()))


def _settings(model: LanguageModel, shape: AttentionShape) -> Settings:
    """Settings that take the same kernels as the model's own, with values that matter on a check's short input."""
    branch = _BRANCH[model.device.type]
    is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    has_sinks = any(name.endswith(".sinks") for name, _ in model.module.named_parameters())
    sinks = _random(model, shape.heads, dtype=torch.float32) if has_sinks else None
    return Settings(0.05, Mask(window=branch, chunk=branch * 7 // 4), 1.0 if is_capped else None, sinks)


def check_row_head(model: LanguageModel, head: RowHead) -> None:
    """Checks a head of the model's vocabulary. Its weights are random, and narrow so that the check is quick."""
    vocabulary = len(head.linear.weight)
    width = 64
    rows = _BRANCH[model.device.type]
    linear = nn.Linear(width, vocabulary, head.linear.bias is not None, device="meta")
    for name, parameter in list(linear.named_parameters()):
        setattr(linear, name, nn.Parameter(_random(model, *parameter.shape).float() / 4))
    hidden = _random(model, rows, width)
    d_logprob, d_entropy = _random(model, 2, rows).float()
    targets = model.tensor(np.linspace(0, vocabulary - 1, rows).astype(np.int64))
    temperature = upload(np.linspace(0.7, 1.3, rows)[:, None], model.device, torch.float32)

    def reference(states: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        logits = finished_logits(states.float() @ linear.weight.T, linear.bias, head.scale, head.cap)
        return logprobs_of_logits(logits, targets, temperature)

    def results(logprobs: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
        states = hidden.detach().requires_grad_()
        with torch.enable_grad():
            outputs = logprobs(states, targets, temperature)
            return [*outputs, *torch.autograd.grad(outputs, [states, *linear.parameters()], [d_logprob, d_entropy])]

    _compare(results(replace(head, linear=linear).logprobs), results(reference), ROUNDING[model.compute_dtype])


def check_compiled_layers(model: LanguageModel) -> None:
    """Compares hidden states, and the gradients of the first layer that trains, which pass through all the others."""
    trained = ([weight for weight in layer.parameters() if weight.requires_grad] for layer in model.layers())
    weights = next(filter(None, trained), [])

    def results(model: LanguageModel, sequences: Sequence[np.ndarray], compiled: bool) -> list[Tensor]:
        rows = [Row(tokens, np.array([1])) for tokens in sequences]
        with _layer_mode(model, compiled):
            with torch.no_grad(), model.autocast():
                scored = model.hidden(rows)[0]
            if not weights:
                return [scored]
            with torch.enable_grad():
                with model.autocast():
                    hidden = model.hidden(rows)[0]
                direction = _random(model, *hidden.shape, dtype=torch.float32)
                gradients = torch.autograd.grad(hidden, weights, direction, materialize_grads=True)
        return [scored, hidden, torch.cat([gradient.flatten() for gradient in gradients])]

    if model.device.type == "cuda":
        results(model, branches(model, count=_TYPICAL_TOKENS // _BRANCH["cuda"]), compiled=True)
    run = partial(results, sequences=branches(model))
    exact = run(replace(model, compute_dtype=torch.float32), compiled=False)
    uncompiled = exact if model.compute_dtype == torch.float32 else run(model, compiled=False)
    for actual, plain, expected in zip(run(model, compiled=True), uncompiled, exact, strict=True):
        _compare([actual], [expected], tolerance(model, relative_error(plain, expected)))


def tolerance(model: LanguageModel, reference_error: float) -> float:
    """The error allowed in a whole model, where rounding adds up, given the reference path's at that precision."""
    return ROUNDING[model.precision] + 3 * reference_error


def branches(model: LanguageModel, count: int = 2) -> list[np.ndarray]:
    """Random sequences with a common beginning."""
    shapes = Shapes.of(model.config)
    rng = np.random.default_rng(0)
    length = min(_BRANCH[model.device.type], shapes.context // 4)
    stem, *rest = rng.integers(shapes.vocabulary, size=(1 + count, length))
    return [np.concatenate([stem, branch]) for branch in rest]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected).abs().sum() / expected.float().abs().sum().clamp(min=1e-30)).item()


def _compare(actual: Sequence[Tensor], expected: Sequence[Tensor], allowed: float) -> None:
    for own, reference in zip(actual, expected, strict=True):
        error = relative_error(own, reference)
        if not error <= allowed:  # Also if it is NaN.
            raise Mismatch(f"its results differ from the reference's by {error:.2g}, where {allowed:.2g} is allowed")


def _random(model: LanguageModel, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Normal random numbers, the same for the same shape. The global generator is left alone."""
    generator = torch.Generator(model.device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device=model.device).to(dtype or model.compute_dtype)


@contextmanager
def _layer_mode(model: LanguageModel, compiled: bool) -> Iterator[None]:
    """Runs the layers compiled or not for the block, and checkpointed, so that a check takes little memory."""
    mode = model.mode
    before = mode.compiled, mode.checkpointed
    mode.compiled, mode.checkpointed = compiled, True
    try:
        yield
    finally:
        mode.compiled, mode.checkpointed = before
