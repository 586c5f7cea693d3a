"""The published checkpoint that a trained model goes back to: its dtypes, and its weights as training saw them."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ding_llm.model.architecture import owner_of, skeleton
from ding_llm.model.saving import save_changed
from ding_llm.model.source import ModelSource
from ding_llm.model.tensor_files import TensorFiles
from ding_llm.model.weight_stream import LazyWeights

from .saved import SavedModel, is_reachable


def origin_of(saved: SavedModel) -> str | None:
    """The base model; or, if an earlier run saved that, the one which that run goes back to. None if it is gone."""
    chain: list[str] = []
    while saved.base and saved.base not in chain and is_reachable(saved.base):
        chain.append(saved.base)
        if not Path(saved.base).expanduser().is_dir():
            break
        saved = SavedModel.find(saved.base)
    return chain[-1] if chain else None


class Published:
    def __init__(self, path: str) -> None:
        self._source = ModelSource(path, "--base")
        self._files = TensorFiles(path)
        if self._source.quantization:  # These formats are made from bf16, and unpack to it.
            self.dtype = torch.bfloat16
        else:
            self.dtype = self._files.main_dtype() or self._source.config.dtype or torch.float32

    def stays_in_float32(self, name: str) -> bool:
        """Whether the publisher left this tensor wider than the rest, as some do with a router's bias."""
        return self.dtype != torch.float32 and self._files.dtypes.get(name) == torch.float32

    def weights_like(self, trained: TensorFiles, scratch: Path) -> TensorFiles:
        """Its weights, unpacked and named as training saves them. If its own files differ, `scratch` gets some."""
        if not self._source.quantization and trained.shapes.keys() <= self._files.shapes.keys():
            return self._files
        save_changed(self._source, {}, scratch)
        return TensorFiles(scratch)


@torch.no_grad()
def save_as_held_in_nf4(path: str, folder: Path) -> None:
    """Write a plain model with the values that quantising gives this one. An adapter has learned to go with those."""
    from transformers.pytorch_utils import Conv1D

    from ding_llm.model.nf4 import bnb

    source = ModelSource(path, "--base")
    module = source.load_weights(torch.device("cpu"), "nf4")
    plain = skeleton(source.config)

    def values(name: str) -> torch.Tensor:
        held: torch.Tensor = module.get_parameter(name)
        if not isinstance(held, bnb.nn.Params4bit):
            return held.detach()
        unpacked: torch.Tensor = bnb.functional.dequantize_4bit(held.data, held.quant_state)
        return unpacked.T if isinstance(owner_of(plain, name)[0], Conv1D) else unpacked

    def fetch(names: Sequence[str], dtype: torch.dtype | None) -> list[torch.Tensor]:
        return [values(name).to(dtype) for name in names]

    shapes = {name: plain.get_parameter(name).shape for name, _ in module.named_parameters()}
    save_changed(source, LazyWeights(shapes, fetch), folder)
