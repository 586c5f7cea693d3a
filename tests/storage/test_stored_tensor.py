"""Rows of a checkpoint's tensors, read from the files of its shards."""

import pytest
import torch
from safetensors.torch import save_file

from ding_llm.storage import stored_tensor
from ding_llm.storage.stored_tensor import StoredTensor, stored_in


@pytest.mark.parametrize("chunk_bytes", [1, 30, 1 << 20])
def test_rows_are_read_in_chunks_across_files(chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_tensor, "_CHUNK_BYTES", chunk_bytes)
    whole, pieces = torch.randn(11, 3), []
    for rank, rows in enumerate(whole.split([4, 7, 0])):
        save_file({"before": torch.ones(5), "rows": rows.clone()}, tmp_path / str(rank))
        pieces += stored_in(tmp_path / str(rank))["rows"].pieces
    stored = StoredTensor(whole.shape, whole.dtype, tuple(pieces))
    for start, stop in [(0, 11), (3, 8), (10, 11), (12, 12)]:
        target = torch.full((stop - start, 3), torch.nan)
        stored.read_into(target, start)
        assert torch.equal(target, whole[start:stop])
