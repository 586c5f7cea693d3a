"""Where the time of a step of ours goes, and how many FLOPs that step needs."""

import gc
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from turns import Turns

from ding_llm.framework import Context, OnlineRLContext
from ding_llm.model.cpu.layers import CpuLayers
from ding_llm.model.fused_layers import FusedLayers
from ding_llm.model.head import Head
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.optimizer import Optimizer
from ding_llm.rollout.eager.kv_pool import KVPool


class Accounts:
    """Wraps our own methods with timers, for the rest of this process."""

    def __init__(self, policy: LLMPolicy, turns: Turns) -> None:
        self._policy = policy
        self._seconds = Counter[str]()
        self._held_tokens = 0
        self._count_held_tokens()
        weights = sum(weight.nbytes for weight in policy.model.parameters())
        # Gradients and AdamW's two moments are still to come.
        self._fixed_bytes = 3 * weights + (weights if turns.on_gpu else psutil.Process().memory_info().rss)
        for owner, method, account in (
            (LLMPolicy, "rollout", "sampling"),
            (LLMPolicy, "forward", "learning"),
            (Optimizer, "step", "optimizer"),
            (Optimizer, "zero_grad", "optimizer"),
        ):
            self._time(owner, method, account, turns.now)
        # Attention with its masks and cache is model work. The sampler, the loss and all planning are not.
        self._collecting = 0.0
        gc.callbacks.append(self._time_collection)
        if not turns.on_gpu:  # There, to wait around each call would change what is measured.
            for owner, method in (
                (LanguageModel, "packed"),
                (FusedLayers, "_forward"),
                (CpuLayers, "logits"),
                (KVPool, "stores"),
                (Head, "logits"),
                (Head, "logprobs"),
                (torch.autograd, "backward"),
            ):
                self._time(owner, method, "model", lambda: time.time() - self._collecting)

    def close(self, ctx: Context) -> dict[str, float]:
        """The figures of the step that ends."""
        figures = dict(self._seconds)
        if isinstance(ctx, OnlineRLContext) and ctx.rollouts:
            figures |= self._work(ctx.rollouts)
        figures["held_tokens"] = self._held_tokens
        self._held_tokens = 0
        self._seconds.clear()
        return figures

    def _count_held_tokens(self) -> None:
        """Counts the most tokens whose activations are held at once: a micro-batch, and the prefixes before it."""
        original = LanguageModel.packed

        def counted(model: LanguageModel, tokens: Any, *args: Any) -> torch.Tensor:
            if torch.is_grad_enabled():
                self._held_tokens = max(self._held_tokens, len(tokens) + (model.held.length if model.held else 0))
            return original(model, tokens, *args)

        LanguageModel.packed = counted

    def _time_collection(self, phase: str, _: dict) -> None:
        """Python's garbage collection is taken off the model's time."""
        self._collecting += time.time() if phase == "stop" else -time.time()

    def _time(self, owner: Any, method: str, account: str, clock: Callable[[], float]) -> None:
        original = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            began = clock()
            result = original(*args, **kwargs)
            self._seconds[account] += clock() - began
            return result

        setattr(owner, method, timed)

    def _work(self, rows: list) -> dict[str, float]:
        """One forward pass of a dense model over each distinct token. Sampling needs one, and training three."""
        model = self._policy.model
        tree = PrefixTree([row.tokens[:-1] for row in rows])
        config = model.config.get_text_config()
        head = model.get_output_embeddings().weight
        tables = {head} | {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        layers = sum(weight.numel() for weight in model.parameters() if weight.ndim > 1 and weight not in tables)
        width = config.num_attention_heads * (getattr(config, "head_dim", None) or 0) or config.hidden_size
        predicting = np.unique(
            np.concatenate([path[row.action_mask[1:]] for path, row in zip(tree.paths, rows, strict=True)])
        )
        attention = 2 * width * config.num_hidden_layers * int((tree.positions + 1).sum())
        return {
            "forward_gflop": 2 * (layers * len(tree) + head.numel() * len(predicting) + attention) / 1e9,
            "distinct_tokens": len(tree),
            "fixed_gb": self._fixed_bytes / 1e9,
        }
