"""Where a model comes from: what is known before its weights load, and the loading itself."""

import hashlib
import json
import os
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from ding_llm._core.dry_run import stop_if_dry_run
from ding_llm.config import Config
from ding_llm.data.chat.encoder import PromptEncoder
from ding_llm.data.chat.template import ChatTemplate
from ding_llm.data.chat.template_probe import probe_of
from ding_llm.errors import InputError, first_line

from .architecture import auto_class, is_causal_lm, is_multimodal, name_of, published_config, skeleton
from .cpu.heap import gc_paused
from .image_processor import ImageProcessor, image_processor
from .quantized import (
    check_quantization,
    check_scales_used,
    check_whole_blocks,
    forget_quantization,
    quantization_of,
    unpacking_options,
)
from .residual import check_residual, needs_residual
from .tensor_files import write_model
from .vision import IMAGE_TYPES
from .weight_stream import by_layer, layer_names, shapes_of

_ADAPTER = "adapter_config.json"
_CONFIG_FILES = ("config.json", _ADAPTER)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_SHARD_BYTES = 50 * 10**9  # As in transformers.


class ModelSource:
    """The config, tokenizer and stop tokens of a Hub id or folder, which holds a model or a LoRA adapter for one."""

    is_given = False
    """Whether the weights are those of a model in memory."""
    adapter_path: str | None = None
    adapter_rank: int | None = None
    adapter_config: Mapping[str, Any] = {}
    tokenizer_id = ""
    """A checksum of a tokenizer that a script has given. Empty: it is that of the path."""
    _key = "model.path"

    def __init__(self, path: str, key: str = "model.path", tokenizer: Any = None) -> None:
        self.path = self.base_path = os.path.expanduser(path)
        self._key = key
        _check_folder(self.path, key)
        stop_if_dry_run()
        _import_transformers()  # Takes seconds, which a mistyped path should not cost.

        with self._explained("config"):
            self._stored_config = self._read_config()
        self.quantization = quantization_of(self._stored_config)
        """`fp8` or `mxfp4`, if the checkpoint's weights are unpacked from that."""
        check_quantization(self.quantization, self.base_path)
        self.config = published_config(self._stored_config)
        self.is_multimodal = is_multimodal(self.config)
        self.takes_images = self.config.model_type in IMAGE_TYPES
        if not is_causal_lm(self.config):
            raise InputError(f"{path} is a {self.config.model_type} model. {key} must name a causal LM.")
        if tokenizer is None:
            has_tokenizer = not self.adapter_path or _find_file(self.path, "tokenizer_config.json")
            self.tokenizer = self._read_tokenizer(self.path if has_tokenizer else self.base_path)
        else:
            self._take_tokenizer(tokenizer)
        self._read_processor([self.base_path, self.path], keeps_template=tokenizer is not None)

        self._resized_vocabulary = self._adapter_vocabulary() if self.adapter_path else None
        if self._resized_vocabulary:
            self.config.get_text_config().vocab_size = self._resized_vocabulary
        self._find_limits(_generation_config(self.base_path))

    def encoder(self, cfg: Config) -> PromptEncoder:
        return PromptEncoder(self.tokenizer, cfg.data, self.context_tokens, partial(self.image_processor, cfg))

    def image_processor(self, cfg: Config) -> ImageProcessor:
        """It loads at the first call, so a run on text needs none."""
        key = json.dumps(cfg.data.image_processor_kwargs, default=str)
        if key not in self._image_processors:
            self._image_processors[key] = image_processor(self, cfg)
        return self._image_processors[key]

    def load_weights(self, device: torch.device, dtype: str = "float32") -> Any:
        """The base model, read straight to the device in `float32`, `bfloat16` or `nf4`, whatever the checkpoint holds.

        Weights that are to train need `float32`: in bf16, small updates round away.
        """
        return self.finish_loading(self.read_module(device, dtype), dtype)

    def read_module(self, device: torch.device, dtype: str) -> Any:
        """The first half of `load_weights`: the model as transformers loads it. On the meta device, none is read."""
        options = unpacking_options(self.quantization)
        options["dtype"] = torch.float32 if dtype == "float32" else torch.bfloat16
        if dtype == "nf4":
            from .nf4 import quantization_config

            self.check_frozen_dtype(dtype)
            options["quantization_config"] = quantization_config(self.config)
        if dtype == "nf4" or device.type != "cpu":
            options["device_map"] = {"": device}
        # transformers' default attention silently leaves this cap out.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        with self._explained("weights"), without_progress_bars():
            check_whole_blocks(self._stored_config, self.base_path)
            module, report = auto_class(self.config).from_pretrained(
                self.base_path,
                **options,
                attn_implementation="eager" if capped else None,
                output_loading_info=True,
                trust_remote_code=False,
            )
        check_scales_used(report["unexpected_keys"], self.base_path)
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.base_path} lacks {len(missing)} weights of a {type(module).__name__}, such as {missing[0]}, "
                "which would start out random. Name a whole causal LM checkpoint."
            )
        # Eval mode for good: with dropout, the learner would not score the distribution that was sampled.
        return module.eval()

    def finish_loading(self, module: Any, dtype: str) -> Any:
        """The second half of `load_weights`, which changes the module in place."""
        from .frozen import hold_narrow

        if self.quantization:
            forget_quantization(module)
        if self._resized_vocabulary:
            with torch.random.fork_rng([]):  # The adapter brings the values.
                module.resize_token_embeddings(self._resized_vocabulary, mean_resizing=False)
        if dtype == "float32":
            module.float()  # MXFP4 unpacks to bf16, whatever is asked for.
        if dtype != "float32":
            hold_narrow(module)
        return module

    def check_frozen_dtype(self, dtype: str) -> None:
        if dtype == "nf4" and needs_residual(self.adapter_config):
            raise InputError(
                f"{self.path} changes the weights of its base model, so that cannot be held in nf4. "
                "Set model.frozen_dtype=bfloat16, or start from the merged model that `ding-llm export` writes."
            )
        if dtype == "nf4" and self.quantization:
            raise InputError(
                f"{self.base_path} is quantized with {self.quantization}, and cannot be loaded in nf4. "
                "Set model.frozen_dtype=bfloat16, or name the model that it was made from."
            )

    def held_dtype(self, frozen_dtype: str) -> str:
        """How its frozen weights are held under this `model.frozen_dtype`."""
        return frozen_dtype

    def bytes_on(self, device: torch.device) -> int:
        """What its weights take there before anything is loaded."""
        return 0

    def adapter_weights(self, key_mapping: dict[str, str] | None = None) -> dict[str, Tensor]:
        """The tensors of the adapter's file."""
        import peft

        assert self.adapter_path
        with self._explained("adapter"):
            return peft.load_peft_weights(self.adapter_path, device="cpu", key_mapping=key_mapping)

    def save(self, module: Any, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
        """Write a folder that `from_pretrained` loads. `weights`, if given, are written in place of the module's."""
        if weights is None:
            _save_pretrained(module, folder)
        else:
            _save_by_layer(module, weights, folder)
        self._stopping_at_turn_end(module.generation_config).to_json_file(folder / "generation_config.json")
        self.save_processor(folder)

    def save_processor(self, folder: Path) -> None:
        """Write the tokenizer with its chat template, and the rest of a multimodal model's processor."""
        self.tokenizer.save_pretrained(folder)
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)

    def _stopping_at_turn_end(self, generation: Any) -> Any:
        """A generation config that also stops where the model learns to: at a turn's end, or a given tokenizer's."""
        has_template = bool(self.tokenizer.chat_template)
        endings = probe_of(ChatTemplate.of(self.tokenizer)).endings(self.stop_ids) if has_template else ()
        undeclared = {token for token in endings if token is not None} - self.stop_ids
        if undeclared or (self.tokenizer_id and self.stop_ids != _stop_ids(generation)):
            generation = copy(generation)
            generation.eos_token_id = sorted(self.stop_ids | undeclared)
        return generation

    def _read_config(self) -> Any:
        """The base model's config. For an adapter, this also sets `base_path` and the `adapter_` attributes."""
        from transformers import AutoConfig

        # transformers, too, takes a folder with both for an adapter.
        if file := _find_file(self.path, _ADAPTER):
            adapter = json.loads(Path(file).read_text(encoding="utf-8"))
            if adapter.get("peft_type") != "LORA":
                raise InputError(f"{self.path} is a {adapter.get('peft_type')} adapter. Name a LoRA one, or a model.")
            check_residual(adapter, self.path)
            self.adapter_path, self.adapter_rank, self.adapter_config = self.path, adapter["r"], adapter
            self.base_path = adapter["base_model_name_or_path"]
            _check_folder(self.base_path, f"base_model_name_or_path in {file}")
        return AutoConfig.from_pretrained(self.base_path, trust_remote_code=False)

    def _read_tokenizer(self, path: str) -> Any:
        from transformers import AutoTokenizer

        with self._explained("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(path, config=self.config, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{path} has no tokenizer files. Save one there with tokenizer.save_pretrained().")
        return tokenizer

    def _take_tokenizer(self, tokenizer: Any) -> None:
        from transformers import PreTrainedTokenizerBase

        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise InputError(
                f"tokenizer= takes a transformers tokenizer, not a {type(tokenizer).__name__}. "
                "Load one with AutoTokenizer, or pass a processor's `tokenizer`."
            )
        self.tokenizer = tokenizer
        content = [sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, tokenizer.eos_token_id]
        self.tokenizer_id = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    def _read_processor(self, paths: list[str], keeps_template: bool) -> None:
        """Keeps a multimodal model's processor files, of which those of a later path go over those of an earlier.

        It also takes the processor's chat template: the tokenizer's may be missing, or lack images.
        """
        self._image_processors: dict[str, ImageProcessor] = {}
        self._processor_files: dict[str, bytes] = {}
        if not (self.is_multimodal and paths):
            return
        from transformers import ProcessorMixin

        with self._explained("processor"):
            for path in dict.fromkeys(paths):
                for name in _PROCESSOR_FILES:
                    if file := _find_file(path, name):
                        self._processor_files[name] = Path(file).read_bytes()
            template = self.tokenizer.chat_template
            if not keeps_template:
                own, _ = ProcessorMixin.get_processor_dict(self.tokenizer.name_or_path)
                template = own.get("chat_template") or template
            template = template or ProcessorMixin.get_processor_dict(self.base_path)[0].get("chat_template")
        self.tokenizer.chat_template = template

    def _find_limits(self, generation: Any) -> None:
        """Sets `context_tokens` and `stop_ids`."""
        text_config = self.config.get_text_config()
        limits = (getattr(text_config, key, None) for key in _CONTEXT_KEYS)
        self.context_tokens: int | None = next((limit for limit in limits if limit and limit > 0), None)
        self.stop_ids = _stop_ids(self.tokenizer, self.config, text_config, generation)

    def _adapter_vocabulary(self) -> int | None:
        """The number of tokens in the embeddings that the adapter carries, if the base model has another."""
        module = skeleton(self.config)
        embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
        layers = {name_of(layer, module).rpartition(".")[2] for layer in (embedding, head)}
        rows = {
            layer: len(weight)
            for name, weight in self.adapter_weights().items()
            for layer in layers & set(name.split("."))
            if name.endswith(".weight") and ".lora_" not in name
        }
        if set(rows.values()) <= {len(embedding.weight)}:
            return None
        if head.weight is not embedding.weight and (lacking := layers - rows.keys()):
            raise InputError(
                f"{self.path} has resized embeddings, but no {lacking.pop()} of that size. "
                "Save the adapter with save_embedding_layers=True."
            )
        return max(rows.values())

    @contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        """Turns a failure to load this part into an error that says what to set."""
        try:
            yield
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The Hub client, safetensors and tokenizers each raise their own kinds.
            raise InputError(
                f"Cannot load the {part} of {self.path}: {first_line(error)}\n"
                f"{self._key} must be a model's folder, or a Hub id that this machine can reach."
            ) from error


_sources: WeakValueDictionary[Hashable, ModelSource] = WeakValueDictionary()
# By the id of a config, which the source keeps alive. A copy of that config is for another run.
_given_sources: WeakValueDictionary[int, ModelSource] = WeakValueDictionary()
_configs_of_given: WeakKeyDictionary[ModelSource, Config] = WeakKeyDictionary()


def use_source(cfg: Config, source: ModelSource | None) -> None:
    """Have `model_source` give this source for this config object, or with None that of `model.path` again."""
    if source is None:
        _given_sources.pop(id(cfg), None)
    else:
        _given_sources[id(cfg)] = source
        _configs_of_given[source] = cfg


def has_source(cfg: Config) -> bool:
    return cfg.model.path is not None or id(cfg) in _given_sources


def model_source(cfg: Config) -> ModelSource:
    """What the config's newest policy was given, or else `published_source`. The parts of a run share its tokenizer."""
    return _given_sources.get(id(cfg)) or published_source(cfg)


def published_source(cfg: Config) -> ModelSource:
    """The source of `model.path`, of which there is one at a time."""
    path = named_path(cfg)
    key = path, _config_files(path)
    source = _sources.get(key)
    if source is None:
        source = _sources[key] = ModelSource(path)
    return source


def named_path(cfg: Config) -> str:
    if cfg.model.path is None:
        raise InputError(
            "No model is named. Set model.path to a Hub id or a folder. "
            "With LLMPolicy(cfg, model=), make the policy first, and give the other parts policy.cfg."
        )
    return cfg.model.path


def _config_files(path: str) -> tuple[tuple[Path, int], ...]:
    """A folder's config files and when each was written. They tell whether a path still names the same model."""
    files = [Path(os.path.expanduser(path), name) for name in _CONFIG_FILES]
    return tuple((file.resolve(), file.stat().st_mtime_ns) for file in files if file.is_file())


def tokenizer_and_stop_ids(path: str) -> tuple[Any, frozenset[int]]:
    """Loads only these two, from a folder that need hold no model."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(path), trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"Cannot load the tokenizer of {path}: {first_line(error)} Name a Hub id or a folder."
        ) from error
    return tokenizer, _stop_ids(tokenizer, _generation_config(os.path.expanduser(path)))


def _save_pretrained(module: Any, folder: Path) -> None:
    generation = module.generation_config
    try:
        generation.validate(strict=True)
    except ValueError:
        # transformers loads sampling settings that contradict each other, but refuses to save them.
        module.generation_config = type(generation)()
    try:
        with without_progress_bars():
            module.save_pretrained(folder)
    finally:
        module.generation_config = generation


def _save_by_layer(module: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Writes what `save_pretrained` would of a module with these weights, which that needs all at once."""
    from transformers.core_model_loading import revert_weight_conversion

    dtypes = {name: tensor.dtype for name, tensor in module.state_dict().items()}
    shapes = shapes_of(weights)

    def stored(layer: Mapping[str, Tensor]) -> dict[str, Tensor]:
        cast = {name: weight.to(dtypes[name]) for name, weight in layer.items()}
        return dict(revert_weight_conversion(module, cast))

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for layer in by_layer(weights):
            yield from stored(layer).items()
            del layer

    layout: dict[str, Tensor] = {}
    for names in layer_names(weights):
        layout |= stored({name: torch.empty(shapes[name], device="meta") for name in names})
    module.config.dtype = module.dtype
    module.config.architectures = [type(module).__name__]
    module.config.save_pretrained(folder)
    write_model(layout, tensors(), folder, _SHARD_BYTES)


def _import_transformers() -> None:
    """Imports the parts that loading needs, which is faster without garbage collection."""
    with gc_paused():
        for name in ("modeling_utils", "models.auto.modeling_auto", "models.auto.tokenization_auto"):
            import_module(f"transformers.{name}")


def _generation_config(path: str) -> Any:
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(path)
    except OSError:  # The file is optional.
        return None


def _stop_ids(*holders: Any) -> frozenset[int]:
    """Every `eos_token_id` of the holders. Often only one lists the id that ends a turn."""
    stop_ids: set[int] = set()
    for holder in holders:
        declared = getattr(holder, "eos_token_id", None)
        if isinstance(declared, int):
            stop_ids.add(declared)
        elif declared is not None:
            stop_ids.update(declared)
    return frozenset(stop_ids)


def _check_folder(path: str, key: str) -> None:
    folder = Path(path)
    if folder.exists() and not any((folder / name).is_file() for name in _CONFIG_FILES):
        hint = f"Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else "Name the model's folder."
        raise InputError(f"{key}={path} holds no config.json. {hint}")
    if not folder.exists() and (path.startswith((".", "/")) or path.count("/") > 1):
        raise InputError(f"The model folder {path} does not exist. Set {key} to a folder or a Hub id.")


def _find_file(path: str, name: str) -> str | None:
    from transformers.utils import cached_file

    try:
        file: str | None = cached_file(path, name)
    except OSError:
        return None
    return file


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hides transformers' own bars. The Hub client's stay, as they are all that shows a long download."""
    from transformers.utils.logging import set_tqdm_hook

    previous = set_tqdm_hook(lambda make_bar, args, kwargs: make_bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
