"""Writes a trained model as a folder to publish or serve."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ding_llm._core.yaml_text import as_yaml
from ding_llm.errors import InputError, SaveError, first_line, one_of
from ding_llm.model.saving import save_trained
from ding_llm.model.source import ModelSource
from ding_llm.model.tensor_files import ADAPTER_FILE, TensorFiles, write_model, write_tensors
from ding_llm.policies.own_parts import OWN_PARTS_FILE, make_models
from ding_llm.storage import load_state
from ding_llm.storage.checkpoints import Checkpoints
from ding_llm.storage.publish import publishing
from ding_llm.storage.run_folder import claim

from .base_model import Published, origin_of, save_as_held_in_nf4
from .card import model_card
from .rounding import Survival, rounded_tensors
from .saved import SETTINGS_FILE, SavedModel

SHARD_BYTES = 4 * 10**9
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_ROUNDINGS = ("auto", "nearest", "stochastic")
# If rounding to the nearest keeps this much of the update, it is the better choice, as it adds the least noise.
_ENOUGH_KEPT = 0.99
_COPIED = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "additional_chat_templates/*.jinja")


@dataclass(frozen=True)
class Export:
    """What `export_model` wrote."""

    folder: Path
    weights: str
    """The folder that they came from."""
    dtype: str
    rounding: str = "nearest"
    kept: float | None = 1.0
    """The share of the update that survives rounding. None if there are no first weights to compare with."""
    noise: float | None = 0.0
    """The size of the rounding error, as a multiple of the update's."""
    kept_by_nearest: float | None = 1.0
    is_as_computed: bool = False
    """Whether the run itself computed with its weights rounded in this way."""

    def describe_rounding(self) -> str:
        if self.dtype == "float32":
            return "The weights are in float32, as they were trained."
        how = "stochastically" if self.rounding == "stochastic" else "to the nearest value"
        text = f"The weights were rounded from float32 to {self.dtype} {how}"
        if self.kept is None:
            return (
                f"{text}. Without the weights that training began with, how much of the update survives is not known."
            )
        text += (
            f", which keeps {self.kept:.1%} of the update, with a rounding error of {self.noise:.2g} times its size."
        )
        if self.rounding == "stochastic":
            return f"{text} Rounding to the nearest would keep {self.kept_by_nearest:.1%}."
        if self.is_as_computed:
            return f"{text} The run computed with weights that were rounded in the same way."
        return text


def export_model(
    run: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    merged: bool = True,
    dtype: str | None = None,
    rounding: str = "auto",
    base: str | os.PathLike[str] | None = None,
) -> Export:
    """Write a run's latest model, or one of its checkpoints, to a new or empty `folder`, with a model card.

    With LoRA, `merged` picks a whole model or the adapter alone. `dtype` is by default that of the published checkpoint
    which the run started from, or of the model that a script gave. `base` is where the former lies, if it has moved.
    """
    one_of("rounding", rounding, _ROUNDINGS)
    if dtype is not None:
        dtype = one_of("dtype", str(dtype).removeprefix("torch."), _DTYPES)
    target = Path(folder).expanduser().resolve()
    _check_free(target)
    saved = SavedModel.find(run, base)
    if not os.path.isdir(saved.weights):
        raise InputError(f"{run} is no folder. Name a run's folder, or a checkpoint in it.")
    if not (merged or saved.has_adapter):
        raise InputError(f"{saved.weights} holds a whole model, and no LoRA adapter. Leave out --adapter.")
    if saved.has_lost_its_nf4_base:
        raise InputError(
            f"In {saved.weights}, the adapter is merged into the base's original weights, though it was trained on "
            "their nf4 values. Name the run's checkpoints/final, or a checkpoints/iteration_<n>."
        )
    if dtype is None and saved.given_model.get("dtype") in _DTYPES:
        dtype = saved.given_model["dtype"]
    if dtype is None or saved.given_base:
        saved.reachable_base("" if saved.given_base else ", or choose a --dtype")
    origin = origin_of(saved)

    with _new_folder(target) as (partial, scratch):
        published = Published(origin) if origin else None
        if dtype is None:
            assert published
            dtype = str(published.dtype).removeprefix("torch.")
        start = None
        if saved.has_nf4_base and merged:
            save_as_held_in_nf4(saved.reachable_base(), scratch / "start")
            start = TensorFiles(scratch / "start")
            unrounded = _in_float32(replace(saved, given_base=str(scratch / "start")), merged, scratch)
        else:
            unrounded = _in_float32(saved, merged, scratch)
        trained = TensorFiles(unrounded)
        if published and merged and dtype != "float32":
            start = start or published.weights_like(trained, scratch / "start")
        elif not merged and saved.first_adapter:
            start = TensorFiles(saved.first_adapter)

        wide = {name for name in trained.shapes if published and published.stays_in_float32(name)}
        dtypes = {name: torch.float32 if name in wide else _DTYPES[dtype] for name in trained.shapes}
        export = Export(target, saved.weights, dtype, is_as_computed=dtype == "bfloat16" and _computed_in_bf16(saved))
        export = _write_weights(export, trained, start, dtypes, rounding, partial, merged)
        _copy_other_files(unrounded, partial, dtype)
        _write_settings(saved, merged, partial)
        card = model_card(saved, target.name, merged, origin, ModelSource(str(partial)), export.describe_rounding())
        (partial / "README.md").write_text(card, encoding="utf-8")
    return export


def _check_free(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} holds something already. Name a new or empty folder.")
    if folder == Path.cwd() or folder.is_mount():
        raise InputError(f"{folder} cannot be replaced by the finished export. Name a new folder within it.")


@contextmanager
def _new_folder(target: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a folder that becomes `target` if the block ends well, and one for scratch files on the same disk."""
    try:
        lock = claim(target)
    except InputError:
        raise InputError(f"Another process is writing to {target}. Name another folder.") from None
    try:
        with publishing(target) as partial, tempfile.TemporaryDirectory(dir=partial) as scratch:
            yield partial, Path(scratch)
            _check_free(target)
    except (OSError, SafetensorError) as error:
        raise SaveError(f"Could not write {target}: {first_line(error)}. Make room, or name another folder.") from error
    finally:
        lock.release()


def _in_float32(saved: SavedModel, merged: bool, scratch: Path) -> Path:
    """A folder with the weights as they were trained: the saved one itself, if it is a whole model."""
    if not (saved.is_checkpoint or saved.has_adapter):
        if ModelSource(saved.weights, "RUN").quantization or not TensorFiles(saved.weights).shapes:
            raise InputError(f"{saved.weights} has no weights as training saves them. Name a run's folder.")
        return Path(saved.weights)
    cfg = saved.config(scratch, {"model.device": "cpu"})
    models = make_models(cfg, model=None, tokenizer=saved.given_tokenizer(), optimizer=None)
    save_trained(models.source, cfg, saved.checkpoint_weights(cfg, models), scratch / "trained", merged)
    return scratch / "trained"


def _computed_in_bf16(saved: SavedModel) -> bool:
    """Whether the run's own passes rounded its weights to the nearest bf16, as on a GPU. Adapters are rounded apart."""
    if saved.run is None or saved.was_trained_with_lora or not saved.setting("model.autocast"):
        return False
    newest = Checkpoints(saved.run / "checkpoints").newest()
    sizes = load_state(newest, only=["sizes"]).get("sizes") if newest else None
    return bool(sizes and sizes["device"] == "cuda")


def _write_weights(
    export: Export,
    trained: TensorFiles,
    start: TensorFiles | None,
    dtypes: dict[str, torch.dtype],
    rounding: str,
    folder: Path,
    merged: bool,
) -> Export:
    """Round and write the weights. Returns `export` with the figures of that."""
    layout = {}
    for name, shape in trained.shapes.items():
        dtype = dtypes[name] if trained.dtypes[name] else trained.read(name).dtype  # Integers stay as they are.
        layout[name] = torch.empty(shape, dtype=dtype, device="meta")

    def write(tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        if merged:
            write_model(layout, tensors, folder, SHARD_BYTES)
        else:
            write_tensors(layout, tensors, folder / ADAPTER_FILE)

    if export.dtype == "float32":
        write(rounded_tensors(trained, None, dtypes, False, Survival()))
        return export
    nearest, chosen = Survival(), Survival()
    for _ in rounded_tensors(trained, start, dtypes, False, nearest):
        pass
    if rounding == "auto":
        keeps_enough = nearest.is_measured and nearest.kept >= _ENOUGH_KEPT
        rounding = "nearest" if keeps_enough or export.is_as_computed else "stochastic"
    write(rounded_tensors(trained, start, dtypes, rounding == "stochastic", chosen))
    export = replace(export, rounding=rounding, is_as_computed=export.is_as_computed and rounding == "nearest")
    if not chosen.is_measured:
        return replace(export, kept=None, noise=None, kept_by_nearest=None)
    return replace(export, kept=chosen.kept, noise=chosen.noise, kept_by_nearest=nearest.kept)


def _copy_other_files(source: Path, folder: Path, dtype: str) -> None:
    """Copy the configs, the tokenizer and the processor."""
    for file in (file for pattern in _COPIED for file in source.glob(pattern)):
        copy = folder / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        if file.name == "config.json":
            config = _with_dtype(json.loads(file.read_bytes()), dtype) | {"dtype": dtype}
            copy.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        elif not file.name.endswith(".index.json") and file.name != OWN_PARTS_FILE:
            shutil.copyfile(file, copy)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A model's config with this dtype in all its parts, and without the paths that they were loaded from."""
    parts = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    dtypes = {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
    return {key: value for key, value in (config | parts | dtypes).items() if key != "_name_or_path"}


def _write_settings(saved: SavedModel, merged: bool, folder: Path) -> None:
    settings = saved.chat_settings()
    if saved.has_nf4_base and not merged:
        settings["model.frozen_dtype"] = "nf4"
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    (folder / SETTINGS_FILE).write_text(as_yaml(tree), encoding="utf-8")
