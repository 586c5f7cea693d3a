"""LoRA adapters, through peft."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ding_llm.config.schema import Config, LoraConfig
from ding_llm.errors import InputError, first_line, suggest

from .source import ModelSource


def check_lora(cfg: LoraConfig, source: ModelSource) -> None:
    """Refuses `lora` keys that would have no effect."""
    sets_shape = cfg.alpha is not None or cfg.target_modules is not None
    if source.adapter_path and (sets_shape or cfg.rank not in (None, source.adapter_rank)):
        raise InputError(
            f"{source.path} is an adapter of rank {source.adapter_rank}, which goes on training as it is. Unset "
            "lora.rank, lora.alpha and lora.target_modules, or start from a model saved with lora.save=merged."
        )
    if sets_shape and cfg.rank is None:
        raise InputError("lora.alpha and lora.target_modules have no effect while LoRA is off. Set lora.rank.")


def _check_targets(module: Any, targets: list[str]) -> None:
    """Refuses a target that names no layer. peft is content if any one of them matches."""
    paths = [f".{name}" for name, _ in module.named_modules()]
    for target in targets:
        if not any(path.endswith(f".{target}") for path in paths):
            names = {path.rpartition(".")[2] for path in paths if not path[-1].isdigit()} - {""}
            raise InputError(
                f"Check lora.target_modules: no layer is named {target!r}. {suggest(target, sorted(names))}"
            )


class Adapter:
    """Puts the source's adapter, or else a new one, into a transformers model in place, and freezes the rest."""

    def __init__(self, module: Any, source: ModelSource, cfg: Config) -> None:
        import peft

        self._source = source
        settings = cfg.lora
        targets = [target for target in settings.target_modules or [] if target != "all-linear"]
        _check_targets(module, targets)
        try:
            with torch.random.fork_rng([]), warnings.catch_warnings():
                torch.default_generator.manual_seed(cfg.seed)
                # Otherwise peft goes on, with those weights as if untrained.
                warnings.filterwarnings("error", "Found missing adapter keys")
                warnings.filterwarnings("ignore", "fan_in_fan_out")
                if source.adapter_path:
                    self._peft = peft.PeftModel.from_pretrained(module, source.adapter_path, is_trainable=True)
                else:
                    assert settings.rank
                    config = peft.LoraConfig(
                        r=settings.rank,
                        lora_alpha=settings.alpha or 2 * settings.rank,
                        target_modules=targets or "all-linear",
                        task_type="CAUSAL_LM",
                    )
                    self._peft = peft.get_peft_model(module, config)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # peft, safetensors and the Hub client each raise their own kinds.
            fix = "Name an adapter that fits its base model." if source.adapter_path else "Check lora.target_modules."
            raise InputError(f"Cannot set up LoRA for {source.path}: {first_line(error)[:200]} {fix}") from error
        self._peft.eval()
        self._weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        for weight in self._weights.values():  # An adapter may train whole copies of frozen layers.
            weight.data = weight.data.float()
        self._start = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """Gives the adapter its first weights for the block, which makes the model the reference.

        That is not the same as switching it off: a run that continues an adapter has that adapter as its reference.
        """
        current = {name: weight.data for name, weight in self._weights.items()}
        try:
            for name, weight in self._weights.items():
                weight.data = self._start[name]
            yield
        finally:
            for name, weight in self._weights.items():
                weight.data = current[name]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._weights.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        shapes = {name: weight.shape for name, weight in self._weights.items()}
        if {name: weight.shape for name, weight in state.items()} != shapes:
            raise InputError("The checkpoint holds other weights than this adapter. Use the `lora` keys of its run.")
        for name, weight in self._weights.items():
            weight.copy_(state[name])

    def save(self, folder: Path) -> None:
        """Write the adapter, which `from_pretrained` loads on top of its base model."""
        base = Path(self._source.base_path)
        self._peft.active_peft_config.base_model_name_or_path = str(base.resolve() if base.exists() else base)
        self._peft.save_pretrained(str(folder), save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # A blank model card.
        self._source.tokenizer.save_pretrained(folder)

    def save_merged(self, folder: Path) -> None:
        """Write a model that needs no peft. It is merged on the CPU, into the checkpoint's own unrounded weights."""
        import peft

        with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng([]):
            self.save(Path(scratch))
            base = self._source.load_weights(torch.device("cpu"))
            output, embedding = base.get_output_embeddings(), base.get_input_embeddings()
            names = [name for name, layer in base.named_modules() if layer is output or layer is embedding]
            adapts_either = any(key.startswith(f"{name}.lora_") for key in self._weights for name in names)
            if output.weight is embedding.weight and adapts_either:
                # The adapter changes only one of the two, and merging would change both.
                output.weight = torch.nn.Parameter(output.weight.clone())
                base.config.tie_word_embeddings = False
            merged = peft.PeftModel.from_pretrained(base, scratch, torch_device="cpu").merge_and_unload()
        self._source.save(merged, folder)
