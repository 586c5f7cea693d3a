"""A model that is read and written a layer at a time is the one that transformers loads and saves whole."""

import json
from pathlib import Path

import peft
import pytest
import tiny
import tiny_vision
import torch
from safetensors.torch import load_file, save_file
from test_quantized import FP8, as_fp8, as_mxfp4, quantize
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.model.architecture import layer_of, saved_tensors
from ding_llm.model.families import SHARING_TYPES
from ding_llm.model.lora import Adapter
from ding_llm.model.saving import save_changed, save_trained
from ding_llm.model.source import ModelSource
from ding_llm.model.stand_in import StandIn
from ding_llm.model.stored import StoredModel
from ding_llm.model.tensor_files import write_tensors
from ding_llm.policies import LLMPolicy

CPU = torch.device("cpu")
MULTIMODAL = [*tiny_vision.ARCHITECTURES, *tiny_vision.TEXT_ONLY]
# Experts that are stacked, a buffer in a layer, a renamed tower, and weights that are transposed.
QUICK = {"deepseek_v3", "gemma3", "qwen3_vl_moe"}


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def assert_read_and_written_as_whole(path, dtypes=("bfloat16", "float32")):
    source = ModelSource(path)
    for dtype in dtypes:
        whole, stored = source.read_module(CPU, dtype), StoredModel(source, dtype)
        expected = whole.state_dict()
        assert list(saved_tensors(stored.module)) == list(saved_tensors(whole))
        assert_equal(zip(expected, stored.read(list(expected)), strict=True), expected)
        assert_equal(*({n: b for n, b in m.named_buffers() if n not in expected} for m in (stored.module, whole)))
    source.save(source.finish_loading(whole, "float32"), Path("whole"))
    save_changed(source, {}, Path("layers"))
    assert_equal(*(load_file(f"{folder}/model.safetensors") for folder in ("layers", "whole")))
    others = [{file.name: file.read_bytes() for file in Path(name).glob("*.json")} for name in ("layers", "whole")]
    assert others[0] == others[1]


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.extended)
        for name in [*MULTIMODAL, *sorted(SHARING_TYPES), "mamba", "opt"]
    ],
)
def test_each_family_has_the_same_weights_buffers_and_files(architecture):
    path = (tiny_vision if architecture in MULTIMODAL else tiny).save_model("model", architecture)
    assert_read_and_written_as_whole(path)


@pytest.mark.parametrize(
    ("architecture", "pack", "settings"), [("qwen3_moe", as_fp8, FP8), ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"})]
)
def test_a_quantised_checkpoint_is_unpacked_alike(architecture, pack, settings):
    quantize(lambda folder: tiny.save_model(folder, architecture, intermediate_size=32), pack, settings)
    assert_read_and_written_as_whole("packed")


@pytest.mark.parametrize("stored", ["both", "both, unequal", "head", "pickled"])
def test_a_tied_weight_may_be_stored_under_either_name_or_both(stored):
    file = Path(tiny.save_model("model", "qwen3"), "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + ("unequal" in stored)
    if stored == "head":
        del weights["model.embed_tokens.weight"]
    file.unlink()
    if stored == "pickled":
        torch.save(weights, "model/pytorch_model.bin")
    else:
        save_file(weights, file, {"format": "pt"})
    assert_read_and_written_as_whole("model", ["float32"])


def test_weights_come_from_the_file_that_the_config_names_and_are_never_made_up(monkeypatch):
    folder = Path(tiny.save_model("model", "llama"))
    (folder / "model.safetensors").rename(folder / "own.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "own.safetensors"}))
    assert_read_and_written_as_whole("model", ["float32"])
    monkeypatch.setattr("ding_llm.model.stored.weight_files", lambda path, names: [])
    with pytest.raises(InputError, match="cannot be read by itself"):
        StoredModel(ModelSource("model"))


@pytest.mark.parametrize("name", ["model.norm.weight", "model.other.weight"])
def test_a_changed_weight_that_does_not_fit_is_refused(name, model_dir):
    with pytest.raises(InputError, match=f"no weight {name} of shape"):
        save_changed(ModelSource(model_dir()), {name: torch.zeros(3)}, Path("saved"))


def test_a_stand_in_holds_one_layer_however_many_it_has(model_dir):
    def held(layers):
        module = StandIn(ModelSource(model_dir(num_hidden_layers=layers)), CPU, "bfloat16").module
        return sum({weight.data_ptr(): weight.nbytes for weight in module.parameters()}.values())

    assert held(5) == held(2)


WITH_HEAD = {"target_modules": ["q_proj", "lm_head"]}
CHANGING_ADAPTERS = [
    ("llama", {"init_lora_weights": "pissa", "rank_pattern": {"1.self_attn.q_proj": 3}, "use_rslora": True}),
    ("llama", {"init_lora_weights": "olora", **WITH_HEAD}),
    ("gpt2", {"init_lora_weights": "pissa", "target_modules": ["c_attn"], "bias": "lora_only"}),
    ("qwen2", {"bias": "all"}),
    ("llama", {"kasa_config": peft.KasaConfig(), **WITH_HEAD}),
    ("llama", {"kasa_config": peft.KasaConfig(), **WITH_HEAD, "save_embedding_layers": True}),
    ("llama", {"init_lora_weights": "pissa", **WITH_HEAD, "save_embedding_layers": True}),
    ("llama", {"init_lora_weights": None}),
    ("llama", {"modules_to_save": ["input_layernorm"]}),
]
REPLICATING_ADAPTERS = [
    ("llama", {"layer_replication": [(0, 2), (1, 2)]}),
    ("llama", {"layer_replication": [(1, 2), (0, 2)], "init_lora_weights": "pissa"}),
    ("deepseek_v3", {"layer_replication": [(0, 2), (1, 2)], "target_modules": ["o_proj"]}),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *CHANGING_ADAPTERS,
        ("llama", {"use_dora": True, "init_lora_weights": False}),
        ("mixtral", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
    ],
)
def test_an_adapter_is_merged_by_layer_as_peft_merges_it(architecture, settings, model_dir):
    model = tiny.save_adapter("adapter", model_dir(architecture), **settings)
    save_trained(ModelSource("adapter"), tiny.config("adapter"), {}, Path("merged"), merged=True)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("architecture", "settings"), REPLICATING_ADAPTERS)
def test_each_replica_of_a_layer_is_merged_with_its_own_adapter(architecture, settings, model_dir):
    model = tiny.save_adapter("adapter", model_dir(architecture), **settings)
    tokens = torch.tensor([tiny.ids("1+2=abc")])
    expected = model(tokens).logits
    save_trained(ModelSource("adapter"), tiny.config("adapter"), {}, Path("by_layer"), merged=True)
    LLMPolicy(tiny.config(model_dir(architecture)), model=model).save_model("given")
    for folder in ("by_layer", "given"):
        tiny.assert_close(AutoModelForCausalLM.from_pretrained(folder)(tokens).logits, expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("architecture", "settings"), [*CHANGING_ADAPTERS, *REPLICATING_ADAPTERS])
def test_a_stand_in_with_an_adapter_reads_what_the_whole_model_has(architecture, settings, dtype, model_dir):
    tiny.save_adapter("adapter", model_dir(architecture), **settings)
    source, cfg = ModelSource("adapter"), tiny.config("adapter")
    whole, stand_in = source.load_weights(CPU, dtype), StandIn(source, CPU, dtype)
    expected = Adapter(whole, source, cfg)
    adapter = Adapter(stand_in.module, source, cfg, stand_in=stand_in)
    assert_equal(adapter.start, expected.start)

    state, stored_names = stand_in.module.state_dict(), stand_in.stored_names(stand_in.module)
    values = zip(stored_names, stand_in.read(list(stored_names.values())), strict=True)
    assert_equal(state | {name: weight.to(state[name].dtype) for name, weight in values}, whole.state_dict())
    # FSDP would gather layers that share a weight all at once.
    weights = [weight for name, weight in stand_in.module.named_parameters(remove_duplicate=False) if layer_of(name)]
    assert len(set(weights)) == len(weights)
    # The matrices of the layers still take the memory of one.
    ends = ("q_proj.base_layer.weight", "c_attn.base_layer.weight", "o_proj.base_layer.weight")
    assert len({weight.data_ptr() for name, weight in state.items() if name.endswith(ends)}) == 1


def test_written_tensors_of_any_dtype_and_shape_are_read_by_safetensors():
    tensors = {
        "odd": torch.randn(3).bfloat16(),
        "transposed": torch.randn(2, 3).T,
        "none": torch.zeros(0, 4),
        "scalar": torch.tensor(7),
        "flags": torch.tensor([True, False, True]),
    }
    write_tensors(tensors, reversed(tensors.items()), file := Path("tensors.safetensors"))
    assert_equal(load_file(file), tensors)
    content = file.read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    assert all(header[name]["data_offsets"][0] % tensor.itemsize == 0 for name, tensor in tensors.items())
