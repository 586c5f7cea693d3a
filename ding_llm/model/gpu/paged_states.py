"""Recurrent layers for decoding. Like paged attention, they find their states by addresses that lie on the device."""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from ding_llm.model.recurrent import Mixer, Snapshot, State

_BLOCK = 4096


class PagedStates:
    """Steps the rows' states in stores that may be replaced, without a CUDA graph having to be captured again."""

    def __init__(self, blank: Snapshot, device: torch.device) -> None:
        self._blank = blank
        self._stores = [(layer, name) for layer, state in blank.items() for name in state]
        self.addresses = torch.zeros(len(self._stores), dtype=torch.int64, device=device)

    def addresses_of(self, stores: Mapping[int, State]) -> list[int]:
        """What `addresses` must hold for these stores, each of which has a state in every row."""
        return [stores[layer][name].data_ptr() for layer, name in self._stores]

    def step(self, indices: Tensor, mixer: Mixer, hidden: Tensor) -> Tensor:
        """With `indices` bound, a `Recur` for one token in each row. A row of index -1 touches no store."""
        blank = self._blank[mixer.layer]
        before = {name: zeros.new_empty((len(hidden), *zeros.shape)) for name, zeros in blank.items()}
        for name, rows in before.items():
            copy_states(rows, self.addresses, self._stores.index((mixer.layer, name)), indices, to_store=False)
        output, after = mixer.run(hidden[:, None], before)
        for name, zeros in blank.items():
            rows = after[name].to(zeros.dtype).contiguous()
            copy_states(rows, self.addresses, self._stores.index((mixer.layer, name)), indices, to_store=True)
        return output[:, 0]


def copy_states(rows: Tensor, addresses: Tensor, store: int, indices: Tensor, to_store: bool) -> None:
    """Copies each row from or to its index in the store at `addresses[store]`."""
    size = rows.numel() // len(rows)
    with torch.cuda.device_of(rows):
        copy_rows[len(rows), triton.cdiv(size, _BLOCK)](rows, addresses, indices, store, size, to_store, _BLOCK)


@triton.jit(do_not_specialize=["store"])
def copy_rows(Rows, Addresses, Indices, store, size, TO_STORE: tl.constexpr, BLOCK: tl.constexpr):
    """Copies a block of one row between `Rows` and its place in a store."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(Indices + row).to(tl.int64)
    stored = tl.load(Addresses + store).to(tl.pointer_type(Rows.dtype.element_ty)) + index * size + offsets
    own = Rows + row * size + offsets
    inside = offsets < size
    if TO_STORE:
        tl.store(stored, tl.load(own, inside), inside & (index >= 0))
    else:
        tl.store(own, tl.load(stored, inside & (index >= 0), 0.0), inside)
