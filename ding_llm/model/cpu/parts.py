"""Turns the parts of the CPU's path on. Each C file is built, and checked against its reference, on first use."""

from ding_llm.model.kernels import Kernels
from ding_llm.model.language_model import LanguageModel

from .embedding import sparse_gradient
from .heap import keep_freed_memory
from .linear import uses_onednn
from .onednn_cache import limit_onednn_caches
from .tree_attention import tree_attend_in_c


def start_cpu_path(model: LanguageModel) -> None:
    """Sets up what scoring and training use. Call it before the model first runs, while oneDNN still takes limits."""
    if uses_onednn():
        limit_onednn_caches()
    keep_freed_memory()
    model.kernels = Kernels("cpu", tree_attend=tree_attend_in_c, around_lookup=sparse_gradient)
