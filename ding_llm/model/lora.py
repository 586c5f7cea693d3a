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
    shaped = cfg.alpha is not None or cfg.target_modules is not None
    if source.adapter_path and (shaped or cfg.rank not in (None, source.adapter_rank)):
        raise InputError(
            f"{source.path} is an adapter of rank {source.adapter_rank}, which goes on training as it is. Unset "
            "lora.rank, lora.alpha and lora.target_modules, or start from a model saved with lora.save=merged."
        )
    if shaped and cfg.rank is None:
        raise InputError("lora.alpha and lora.target_modules have no effect while LoRA is off. Set lora.rank.")


class Adapter:
    """Puts the source's adapter, or else a new one, into a transformers model in place, and freezes the rest."""

    def __init__(self, module: Any, source: ModelSource, cfg: Config) -> None:
        import peft

        self._source, settings = source, cfg.lora
        targets = [each for each in settings.target_modules or [] if each != "all-linear"]
        layers = [f".{name}" for name, _ in module.named_modules()]
        for target in targets:  # peft is content if any one of them matches.
            if not any(each.endswith(f".{target}") for each in layers):
                names = {each.rpartition(".")[2] for each in layers if not each[-1].isdigit()} - {""}
                raise InputError(
                    f"Check lora.target_modules: no layer is named {target!r}. {suggest(target, sorted(names))}"
                )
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
        self._weights = {name: each for name, each in module.named_parameters() if each.requires_grad}
        for weight in self._weights.values():  # An adapter may train whole copies of frozen layers.
            weight.data = weight.data.float()
        self._start = {name: each.detach().clone() for name, each in self._weights.items()}

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """Not the same as switching it off: a run that continues an adapter has that adapter as its reference."""
        current = {name: each.data for name, each in self._weights.items()}
        try:
            for name, each in self._weights.items():
                each.data = self._start[name]
            yield
        finally:
            for name, each in self._weights.items():
                each.data = current[name]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: each.detach() for name, each in self._weights.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if {name: each.shape for name, each in state.items()} != {n: e.shape for n, e in self._weights.items()}:
            raise InputError("The checkpoint holds other weights than this adapter. Use the `lora` keys of its run.")
        for name, each in self._weights.items():
            each.copy_(state[name])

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
            adapted = [name for name, layer in base.named_modules() if layer is output or layer is embedding]
            if output.weight is embedding.weight and any(
                key.startswith(f"{name}.lora_") for key in self._weights for name in adapted
            ):
                # The adapter changes only one of the two, and merging would change both.
                output.weight, base.config.tie_word_embeddings = torch.nn.Parameter(output.weight.clone()), False
            merged = peft.PeftModel.from_pretrained(base, scratch, torch_device="cpu").merge_and_unload()
        self._source.save(merged, folder)
