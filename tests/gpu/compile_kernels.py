"""Compiles each kernel for one GPU, as the product launches it, and prints its shared memory. It needs no GPU.

Usage: compile_kernels.py CAPABILITY DTYPE HEAD_SIZE[+cap][+sinks]...
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from ding_llm.model.attention import Settings
from ding_llm.model.gpu import paged_attention, paged_kernels, paged_states, tree_attention, tree_kernels
from ding_llm.model.prefix_tree import PrefixTree


class Compiler:
    """Takes a kernel's place."""

    def __init__(self, kernel, target, results):
        self.kernel, self.target, self.results = kernel, target, results

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, num_stages=3, num_warps=4, **kwargs):
        values = dict(zip(self.kernel.arg_names, args, strict=False)) | kwargs
        signature, constants, aligned = {}, {}, {}
        for index, parameter in enumerate(self.kernel.params):
            value = values[parameter.name]
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = mangle_type(value)
            if isinstance(value, torch.Tensor):
                aligned[index,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, aligned)
        compiled = triton.compile(source, self.target, {"num_stages": num_stages, "num_warps": num_warps})
        self.results.append(
            {
                "kernel": self.kernel.__name__,
                "shared": compiled.metadata.shared,
                "atomics": "atom." in compiled.asm["ptx"],
            }
        )


def launch_all(dtype, head_size, features):
    settings = Settings(cap=50.0 if "cap" in features else None, sinks=torch.zeros(12) if "sinks" in features else None)
    tree, cpu = PrefixTree([np.arange(4)]), torch.device("cpu")
    query, key = (torch.zeros(4, heads, head_size, dtype=dtype, requires_grad=True) for heads in (12, 2))
    tree_attention.tree_attend_in_triton(tree, 0, cpu)(0, query, key, key, settings).sum().backward()
    plan, numbers = tree_attention.TreePlan(tree, np.arange(4), cpu), torch.zeros(4, dtype=torch.int32)
    tree_attention.attend_to_cache(plan, query, torch.stack([key, key], 1), numbers, settings)
    for splits in (1, 8):
        paged_attention.count_splits = lambda programs, device, splits=splits: splits
        paged_attention.paged_attention(numbers.long(), numbers, 0, query, key, key, settings)
    states = paged_states.PagedStates({0: {"recurrent": query[0]}}, cpu)
    states.step(numbers, SimpleNamespace(layer=0, run=lambda hidden, state: (hidden, state)), query)


if __name__ == "__main__":
    capability, dtype, *layers = sys.argv[1:]
    results, target = [], GPUTarget("cuda", int(capability), 32)
    kernels = {tree_kernels: ("forward", "query_gradient", "key_gradient"), paged_kernels: ("attend", "join_splits")}
    kernels[paged_states] = ("copy_rows",)
    for module, names in kernels.items():
        for name in names:
            setattr(module, name, Compiler(getattr(module, name), target, results))
    for layer in layers:
        head_size, *features = layer.split("+")
        launch_all(getattr(torch, dtype), int(head_size), features)
        for result in results:
            result.setdefault("layer", layer)
    print(json.dumps(results))
