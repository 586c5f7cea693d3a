"""A model that the user has loaded or edited. Nothing on disk stands for it, so its weights are never read again."""

import os
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from ding_llm.errors import InputError

from .architecture import is_causal_lm, is_multimodal
from .quantized import quantization_of
from .source import ModelSource
from .vision import IMAGE_TYPES


class GivenSource(ModelSource):
    """The source of a transformers model or a `PeftModel`.

    `path`, or else where the model was loaded from, only gives what the model lacks: a tokenizer, an image processor.
    """

    is_given = True

    def __init__(self, model: Any, tokenizer: Any, path: str | None) -> None:
        self.model = model
        module = unwrapped(model)
        _check_model(model, module)
        self.path = f"the given {type(module).__name__}"
        self.base_path = os.path.expanduser(path or module.name_or_path)
        self.adapter_rank = None if module is model else model.active_peft_config.r
        self.quantization = None
        self.config = deepcopy(module.config)
        self.is_multimodal = is_multimodal(self.config)
        self.takes_images = self.config.model_type in IMAGE_TYPES
        if tokenizer is None and not self.base_path:
            raise InputError("The model was not loaded from a folder, so it has no tokenizer. Pass tokenizer= too.")
        self._take_tokenizer(self._read_tokenizer(self.base_path) if tokenizer is None else tokenizer)
        self._read_processor([self.base_path] if self.base_path else [], keeps_template=tokenizer is not None)
        self._find_limits(module.generation_config)
        self.dtype = str(module.dtype).removeprefix("torch.")
        """As it was given, before training widens it."""
        self._is_bf16 = any(weight.dtype == torch.bfloat16 for weight in module.parameters())

    def check_frozen_dtype(self, dtype: str) -> None:
        if dtype == "nf4":
            raise InputError(
                "A given model cannot be quantized to nf4. Unset model.frozen_dtype, or save the model and name its "
                "folder as model.path."
            )

    def held_dtype(self, frozen_dtype: str) -> str:
        """The user's weights are never rounded."""
        return frozen_dtype if self._is_bf16 else "float32"

    def bytes_on(self, device: torch.device) -> int:
        return sum(weight.nbytes for weight in self.model.parameters() if weight.device.type == device.type)


def unwrapped(model: Any) -> Any:
    """The transformers model of a `PeftModel`, with the adapter inside it. Any other model is itself."""
    return model.get_base_model() if _is_peft_model(model) else model


def cpu_copy(model: Any) -> Any:
    """A deep copy that takes no memory on a GPU, and has no gradients."""
    copies: dict[int, Any] = {id(buffer): buffer.to("cpu", copy=True) for buffer in model.buffers()}
    for weight in model.parameters():
        copies[id(weight)] = nn.Parameter(weight.detach().to("cpu", copy=True), weight.requires_grad)
    return deepcopy(model, copies)


def make_ready(module: Any, device: torch.device, dtype: str) -> None:
    """Make a model, in place, what `ModelSource.load_weights` gives. Its parameters stay the same objects.

    With `dtype=bfloat16`, its frozen matrices stay as narrow as they are.
    """
    from .frozen import hold_narrow

    module.zero_grad()
    module.eval()  # With dropout, the learner would not score the distribution that was sampled.
    for tensor in (*module.parameters(), *module.buffers()):
        widens = tensor.is_floating_point() and (dtype == "float32" or tensor.requires_grad)
        tensor.data = tensor.data.to(device, torch.float32 if widens else tensor.dtype)
    text_config = module.config.get_text_config()
    if getattr(text_config, "attn_logit_softcapping", None):  # The default attention silently leaves this cap out.
        module.set_attn_implementation("eager")
    elif "flash" in text_config._attn_implementation:  # noqa: SLF001  # It takes no fp32.
        module.set_attn_implementation("sdpa")
    if dtype != "float32":
        hold_narrow(module)


def _is_peft_model(model: Any) -> bool:
    if not hasattr(model, "peft_config"):  # Importing peft takes seconds.
        return False
    import peft

    return isinstance(model, peft.PeftModel)


def _check_model(model: Any, module: Any) -> None:
    from transformers import PreTrainedModel

    if not isinstance(module, PreTrainedModel):
        raise InputError(
            f"model= takes a transformers model or a PeftModel, not a {type(module).__name__}. "
            "Name a folder or a Hub id as model.path, and leave compiling and sharding to the policy."
        )
    if not is_causal_lm(module.config) or not module.can_generate():
        raise InputError(f"{type(module).__name__} is no causal LM. Load the model with AutoModelForCausalLM.")
    if quantization_of(module.config):
        raise InputError(
            "The given model is quantized. Load it plain, or for QLoRA name it as model.path, with lora.rank and "
            "model.frozen_dtype=nf4."
        )
    devices = {weight.device for weight in module.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise InputError("The given model is split over devices, or lacks weights. Load it without a device_map.")
    if model is module and hasattr(module, "peft_config"):
        raise InputError("The given model has an adapter inside it. Pass the PeftModel around it, or merge it first.")
    if model is not module:
        settings = model.active_peft_config
        if len(model.peft_config) > 1 or settings.peft_type != "LORA" or settings.alora_invocation_tokens:
            raise InputError("A PeftModel must have one adapter, of plain LoRA. Merge or delete any other.")
    if not any(weight.requires_grad for weight in module.parameters()):
        raise InputError("All weights of the given model are frozen. Load an adapter with is_trainable=True.")
