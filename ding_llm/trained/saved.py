"""Finds the weights that a path means, and the settings of the run that trained them. Nothing here writes to a run."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from ding_llm._core.text_file import read_text
from ding_llm._core.yaml_text import InvalidYaml, read_run_config, read_yaml
from ding_llm.config import Config, load_config
from ding_llm.config.places import is_run_config, relocated, started_in
from ding_llm.errors import InputError, first_line
from ding_llm.model.architecture import is_within, skeleton, tower_names, with_wrapper_names
from ding_llm.model.source import tokenizer_and_stop_ids
from ding_llm.model.weight_stream import LazyWeights, shapes_of
from ding_llm.policies.learner.models import Models
from ding_llm.policies.own_parts import OWN_PARTS_FILE
from ding_llm.policies.upgrade import keep_former_values, with_frozen_towers
from ding_llm.scrub import scrubbed
from ding_llm.storage import gathered, load_state, loop_format
from ding_llm.storage.checkpoints import Checkpoints, check_whole

SETTINGS_FILE = "ding_llm.yaml"
"""In an exported folder: the settings that `ding-llm chat` would have taken from the run."""
CHAT_KEYS = (
    *(f"data.{name}" for name in ("system_prompt", "use_chat_template", "chat_template_kwargs")),
    *(f"rollout.{name}" for name in ("max_new_tokens", "temperature", "top_p", "top_k", "min_p", "stop")),
    "rollout.thinking_tokens",
    "seed",
)
"""The keys that decide a prompt's ids, and how a reply is sampled."""
ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_KEYS = ("lora.rank", "lora.alpha", "lora.target_modules", "model.train_vision")


@dataclass(frozen=True)
class SavedModel:
    weights: str
    """A Hub id, or the folder of a model, an adapter or a checkpoint."""
    run: Path | None
    settings: dict[str, Any]
    """The run's config as nested dicts, without secrets. An export has a few keys, and any other model none."""
    given_base: str | None = None

    @classmethod
    def find(cls, path: str | os.PathLike[str], base: str | os.PathLike[str] | None = None) -> Self:
        """A run folder means its latest weights. `base` is where the model that the run started from now lies."""
        path = os.path.expanduser(path)
        given_base = None if base is None else os.path.expanduser(base)
        if not is_reachable(path):
            raise InputError(f"{path} does not exist, here or on the Hub as far as it can be reached. Check the name.")
        if (exported := _text_of(path, SETTINGS_FILE)) is not None:
            return cls(path, None, _exported_settings(exported, path), given_base)
        folder = Path(path).resolve()
        for run in (folder, *folder.parents[:2]) if folder.is_dir() else ():
            if (settings := _run_settings(run)) is None:
                continue
            saved = cls(str(_latest_weights(run) if run == folder else folder), run, settings, given_base)
            return saved._with_adapter_apart() if run == folder else saved
        return cls(path, None, {}, given_base)

    @property
    def is_checkpoint(self) -> bool:
        """Whether the weights are a policy's state, which needs the run's settings and its base model."""
        return Path(self.weights, "state.json").is_file()

    @cached_property
    def own_parts(self) -> dict[str, Any]:
        """What a script gave the policy: any of `model`, `tokenizer` and `optimizer`."""
        if self.is_checkpoint:
            return dict(load_state(self.weights, only=["own_parts"]).get("own_parts", {}))
        file = Path(self.weights, OWN_PARTS_FILE)
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (ValueError, TypeError):
            raise InputError(f"{file} is damaged. Restore or remove it.") from None

    @property
    def given_model(self) -> dict[str, Any]:
        """The `dtype` of the model that a script gave, and whether it trained with `lora`. Empty if it gave none."""
        if self.is_checkpoint and "model" in self.own_parts:
            raise self._needs_script("model")
        return dict(self.own_parts.get("model", {}))

    @property
    def first_adapter(self) -> str | None:
        """The adapter that the run went on training, if it began with one."""
        path: str | None = self.setting("model.path")
        return path if not self.given_model and _base_of_adapter(path) else None

    @cached_property
    def has_adapter(self) -> bool:
        if not self.is_checkpoint:
            return _base_of_adapter(self.weights) is not None
        return bool(self.setting("lora.rank") or _base_of_adapter(self.setting("model.path")))

    @property
    def has_nf4_base(self) -> bool:
        return self.setting("model.frozen_dtype") == "nf4" and self.has_adapter

    @property
    def has_lost_its_nf4_base(self) -> bool:
        """Whether `lora.save=merged` has put the adapter into other weights than those that it was trained on."""
        return self.setting("model.frozen_dtype") == "nf4" and self.was_trained_with_lora and not self.has_adapter

    @property
    def was_trained_with_lora(self) -> bool:
        if self.given_model:
            return bool(self.given_model["lora"])
        return self.has_adapter or bool(self.setting("lora.rank")) or self.setting("lora.save") == "merged"

    @cached_property
    def base(self) -> str | None:
        """The whole model that the run started from, or that the adapter belongs on. It may be gone."""
        if self.given_base:
            return self.given_base
        start = None if self.given_model else self.setting("model.path")  # A given model may differ in any way.
        places = [place for place in (_base_of_adapter(self.weights), _base_of_adapter(start) or start) if place]
        return next(filter(is_reachable, places), places[0] if places else None)

    def reachable_base(self, other_fix: str = "") -> str:
        if self.base is None or not is_reachable(self.base):
            where = f"is no longer at {self.base}" if self.base else "is not known"
            raise InputError(f"The base model of {self.weights} {where}. Name it with --base{other_fix}.")
        return self.base

    def setting(self, key: str) -> Any:
        return value_at(self.settings, key)

    def chat_settings(self) -> dict[str, Any]:
        """Those `CHAT_KEYS` that are set. A system prompt that all task sets share counts as the run's."""
        values = {key: self.setting(key) for key in CHAT_KEYS}
        if len(prompts := self.system_prompts()) == 1:
            values["data.system_prompt"] = prompts.pop()
        return {key: value for key, value in values.items() if value is not None}

    def system_prompts(self) -> set[str | None]:
        """That of each task set."""
        default = self.setting("data.system_prompt")
        return {taskset.get("system_prompt") or default for taskset in self.setting("data.tasksets") or [{}]}

    def config(self, scratch: Path, settings: Mapping[str, Any], overrides: Iterable[str] = ()) -> Config:
        """A config that loads this model, with these `settings` and none of the run's data, code or secrets.

        It may refer to files in `scratch`. A checkpoint's weights then need `restore`.
        """
        tree = {**settings, "model.path": self._model_path(scratch)}
        if self.is_checkpoint:
            tree |= {key: value for key in _ADAPTER_KEYS if (value := self.setting(key)) is not None}
        cfg = load_config(tree, overrides)
        if self.run:
            keep_former_values(cfg, self.settings, evaluates=False)
        return cfg

    def given_tokenizer(self) -> Any:
        """The tokenizer that a script gave, if the weights are a checkpoint, which holds none. Otherwise None."""
        if not (self.is_checkpoint and "tokenizer" in self.own_parts):
            return None
        if self.run is None or not (self.run / "tokenizer").is_dir():
            raise self._needs_script("tokenizer")
        return tokenizer_and_stop_ids(str(self.run / "tokenizer"))[0]

    def checkpoint_weights(self, cfg: Config, models: Models) -> Mapping[str, Tensor]:
        """A checkpoint's weights for the models of `config` and `given_tokenizer`, still on disk. Others have none."""
        if not self.is_checkpoint:
            return {}
        check_whole(Path(self.weights))
        state = load_state(self.weights, only=("model", "train_vision"), lazy=True)
        if "model" not in state:
            raise InputError(f"{self.weights} is not the checkpoint of an LLMPolicy. Name a model's folder.")
        if models.tokenizer_id != self.own_parts.get("tokenizer", ""):
            raise self._needs_script("tokenizer")
        stored = with_frozen_towers(state | {"critic": None, "optimizer": {"moments": {}}}, cfg, models)["model"]
        if self.has_adapter:
            adapter: dict[str, Tensor] = gathered(stored)
            return adapter
        module = skeleton(models.source.config)
        own = module.state_dict()
        stored = with_wrapper_names(stored, own)
        towers = tower_names(module)  # A checkpoint of the text model alone leaves them as they are.
        shapes = {name: tensor.shape for name, tensor in own.items() if name in stored or not is_within(name, towers)}
        if shapes_of(stored) != shapes:
            raise InputError(f"{self.weights} does not fit {self.base}. Name its base model with --base.")
        return LazyWeights(shapes, lambda names, dtype: [gathered(stored[name]).to(dtype) for name in names])

    def restore(self, cfg: Config, models: Models) -> None:
        """Put a checkpoint's weights into the models. Others are there already."""
        if not self.is_checkpoint:
            return
        load = models.load_weights_state if self.has_adapter else models.load_trained_weights
        load(self.checkpoint_weights(cfg, models))

    def _needs_script(self, part: str) -> InputError:
        return InputError(
            f"{self.weights} needs the {part} that a script gave its policy. Name the run's `model` or "
            "`checkpoints/eval`, or resume the script and have it call policy.save_model(folder)."
        )

    def _with_adapter_apart(self) -> Self:
        """The final checkpoint in place of a merged `model`, which has lost the adapter and any nf4 base."""
        weights = Path(self.weights)
        final = type(self)(str(weights.parent / "checkpoints" / "final"), self.run, self.settings, self.given_base)
        is_merged = weights.name == "model" and self.setting("lora.save") == "merged" and not self.given_model
        if is_merged and final.is_checkpoint and final.has_adapter and final.base and is_reachable(final.base):
            return final
        return self

    def _model_path(self, scratch: Path) -> str:
        """What `model.path` has to be. An adapter whose base has moved is copied, to name the new place."""
        if self.is_checkpoint and not self.settings:
            raise InputError(f"{self.weights} is a checkpoint without its run. Put it back in the run's checkpoints.")
        path: str = (self.first_adapter or self.reachable_base()) if self.is_checkpoint else self.weights
        named_base = _base_of_adapter(path)
        if named_base is None:
            return path
        if named_base == self.reachable_base():
            return path
        from huggingface_hub import snapshot_download

        copy = scratch / "adapter"
        copy.mkdir()
        for file in filter(Path.is_file, Path(path if os.path.isdir(path) else snapshot_download(path)).iterdir()):
            shutil.copyfile(file, copy / file.name)
        config = json.loads((copy / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": self.base}
        (copy / ADAPTER_CONFIG).write_text(json.dumps(config), encoding="utf-8")
        return str(copy)


def is_hub_id(path: str) -> bool:
    """Whether it has the form of one, and is no path of this machine."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path) is not None and not os.path.exists(path)


def is_reachable(path: str) -> bool:
    """A relative path that is gone has the form of a Hub id too, so the Hub is asked."""
    if os.path.exists(os.path.expanduser(path)):
        return True
    return any(_text_of(path, name) for name in ("config.json", ADAPTER_CONFIG))


def value_at(tree: Any, key: str) -> Any:
    """The value of a dotted key in nested dicts, or None."""
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _text_of(path: str, name: str) -> str | None:
    """A file of a folder or Hub id, if it has that."""
    from transformers.utils import cached_file

    if os.path.isdir(os.path.expanduser(path)) or is_hub_id(path):
        with suppress(OSError):
            return Path(cached_file(os.path.expanduser(path), name)).read_text(encoding="utf-8")
    return None


def _base_of_adapter(path: str | None) -> str | None:
    """None if the path holds no adapter."""
    if path is None or (text := _text_of(path, ADAPTER_CONFIG)) is None:
        return None
    try:
        return str(json.loads(text)["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"The {ADAPTER_CONFIG} of {path} names no base model. Restore that file.") from None


def _exported_settings(text: str, path: str) -> dict[str, Any]:
    with suppress(InvalidYaml):
        if isinstance(settings := read_yaml(text), dict):
            return settings
    raise InputError(f"The {SETTINGS_FILE} of {path} is damaged. Restore or remove it.")


def _run_settings(folder: Path) -> dict[str, Any] | None:
    """The config that a run has stored, with paths that hold from here. None if the folder holds no run."""
    file = folder / "config.yaml"
    newest = Checkpoints(folder / "checkpoints").newest()
    if file.is_file():
        try:
            tree = read_run_config(read_text(file, "config file"))
        except InvalidYaml as error:
            if not newest:  # It may be anyone's.
                return None
            raise InputError(f"{file} is not valid YAML: {error}. Restore it.") from None
        is_whole = isinstance(tree, dict) and {"out", "version", "data", "eval", "lora", "train"} <= tree.keys()
        if is_whole and (is_run_config(tree, file) or (folder / "model").is_dir()):  # A copy may have no logs.
            return relocated(scrubbed(tree), folder, started_in(folder))
    if newest and (newest / loop_format.TREE).is_file():  # A script without loggers writes no config.yaml.
        try:
            tree = loop_format.read(newest)["config"]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{newest} is not a whole checkpoint: {first_line(error)}") from None
        if tree:
            return relocated(scrubbed(tree), folder, tree.get("started_in"))
    return None


def _latest_weights(run: Path) -> Path:
    """`model`, unless the run has gone on since it wrote that, or has yet to write it."""
    newest = Checkpoints(run / "checkpoints").newest()
    if (run / "model").is_dir() and (newest is None or newest.name == "final"):
        return run / "model"
    if newest is not None:
        return newest
    best = run / "checkpoints" / "eval"
    hint = f"Its best so far is {best}." if best.is_dir() else "Wait for its first checkpoint, or name another run."
    raise InputError(f"The run {run} has saved no model and no checkpoint. {hint}")
