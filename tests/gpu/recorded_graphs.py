"""A stand-in for CUDA graphs: the operations of a step, replayed on the same memory with no Python of the step's."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ding_llm.model.attention import Mask, Settings
from ding_llm.model.gpu import paged_states
from ding_llm.model.gpu.paged_attention import paged_attention
from ding_llm.model.gpu.paged_states import copy_states
from ding_llm.rollout.graph import decoder, graphs

# What waits for the device, or copies the host's data to it. A graph can hold neither.
HOST_OPERATIONS = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2", "lift_fresh"}
HOST_METHODS = {"tolist", "numpy", "item", "cpu", "__bool__", "__int__", "__float__", "__array__"}


@torch.library.custom_op(
    "ding_llm_tests::paged_attention",
    mutates_args=(),
    schema="(Tensor a, Tensor n, int layer, Tensor q, Tensor k, Tensor v, "
    "float? scale, int? window, int? chunk, float? cap, Tensor? sinks) -> Tensor",
)
def _operator(a, n, layer, q, k, v, scale, window, chunk, cap, sinks):
    return paged_attention(a, n, layer, q, k, v, Settings(scale, Mask(window, chunk), cap, sinks))


def paged_attention_operator(*args):
    """One operation in the record, as the kernel is one launch in a graph."""
    *tensors, (scale, mask, cap, sinks) = args
    return _operator(*tensors, scale, mask.window, mask.chunk, cap, sinks)


@torch.library.custom_op("ding_llm_tests::copy_states", mutates_args=("rows",))
def copy_states_operator(
    rows: torch.Tensor, addresses: torch.Tensor, store: int, indices: torch.Tensor, to_store: bool
) -> None:
    copy_states(rows, addresses, store, indices, to_store)


class _NoHostMethods(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in HOST_METHODS:
            raise RuntimeError(f"host read: {function.__name__}")
        return function(*args, **kwargs or {})


class Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in HOST_OPERATIONS:
            raise RuntimeError(f"host read: {operator}")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            # Aliases keep the memory, as a graph does, whatever becomes of the tensor objects.
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, args, kwargs, recorded in self.calls:
            result = operator(*args, **kwargs)
            for place, value in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(place, torch.Tensor) and place.data_ptr() != value.data_ptr():
                    place.copy_(value)


def record_graphs(monkeypatch):
    """Makes new engines use records as their graphs, and returns the list that the records go into."""
    records = []

    class RecordedGraphs:
        def __init__(self, device):
            pass

        def capture(self, step):
            with _NoHostMethods(), Record() as record:
                step()
            records.append(record)
            return record.replay

    monkeypatch.setattr(graphs, "CudaGraphs", RecordedGraphs)
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(decoder, "paged_attention", paged_attention_operator)
    monkeypatch.setattr(paged_states, "copy_states", copy_states_operator)
    return records
