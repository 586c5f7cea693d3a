"""An export loads with plain transformers or peft, and is the model that was trained."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
import yaml
from markdown_it import MarkdownIt
from peft import PeftModel
from safetensors.torch import load_file, save_file
from test_quantized import FP8, as_fp8, as_mxfp4, quantize
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from ding_llm import InputError, recipes
from ding_llm import middleware as mw
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.policies import LLMPolicy
from ding_llm.storage import load_state, save_state
from ding_llm.trained import export_model, exporting, rounding
from ding_llm.trained.rounding import round_stochastically

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = torch.tensor([tiny.ids("1+2=abc 3+4=?\n56+7=hgfed")])
LORA = "lora.rank=2"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A relative path that is gone would be looked for on the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def train(base, *settings):
    """Train `run` on a few examples, and return its policy."""
    rows = tiny.write_jsonl("rows.jsonl", [{"prompt": f"{n}+1=?", "completion": "abc"} for n in range(4)])
    sizes = "algorithm.name=sft", "train.steps=2", "train.rows_per_batch=4", "train.lr=1e-2"
    cfg = load_config({"model": {"path": base, "device": "cpu"}, "data.path": rows, "out": "run"}, [*sizes, *settings])
    recipes.train(cfg)
    return LLMPolicy.newest() or restored("run", "final")


def restored(run, checkpoint):
    policy = LLMPolicy(load_config(f"{run}/config.yaml"))
    policy.load_state_dict(load_state(f"{run}/checkpoints/{checkpoint}"))
    return policy


def load(folder, **options):
    """In float32, so that only the rounding of the weights shows."""
    is_multimodal = "image-text-to-text" in Path(folder, "README.md").read_text()
    loader = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
def logprobs(model):
    return model(input_ids=TOKENS).logits.float().log_softmax(-1)


def assert_is_trained(model, trained, start, tolerance=0.05):
    """It differs from the trained model by a small share of what the training changed."""
    tiny.assert_close(logprobs(model) - logprobs(start), logprobs(trained) - logprobs(start), tolerance)


def dtypes(folder):
    return {tensor.dtype for file in Path(folder).glob("*.safetensors") for tensor in load_file(file).values()}


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def fp32(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def test_a_tied_model_gets_its_checkpoints_dtype_or_the_chosen_one(model_dir, monkeypatch, capsys):
    base = model_dir("qwen3", dtype=torch.bfloat16)
    trained = train(base).model
    before = files("run")
    assert main(["export", "run", "exported"]) == 0
    assert "to bfloat16 to the nearest value, which keeps" in capsys.readouterr().out
    assert dtypes("exported") == {torch.bfloat16} == {AutoModelForCausalLM.from_pretrained("exported").dtype}
    assert load_file("exported/model.safetensors").keys() == load_file(f"{base}/model.safetensors").keys()
    model = load("exported")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_is_trained(model, trained, fp32(base))

    monkeypatch.setattr(exporting, "SHARD_BYTES", 20_000)
    for dtype, tolerance in (torch.float32, 1e-5), (torch.float16, 0.01):
        export_model("run", str(dtype), dtype=dtype)
        assert dtypes(str(dtype)) == {dtype} and len(list(Path(str(dtype)).glob("*.safetensors"))) > 1
        assert_is_trained(load(str(dtype)), trained, fp32(base), tolerance)
    assert files("run") == before


def test_a_small_update_survives_and_its_share_is_told(model_dir, monkeypatch):
    monkeypatch.setattr(rounding, "PIECE_VALUES", 1000)
    base = model_dir(dtype=torch.bfloat16)
    trained = train(base, "train.lr=2e-5").model

    def weights(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    start = weights(fp32(base))
    update = weights(trained) - start
    exports = {how: export_model("run", how, rounding=how) for how in ("auto", "nearest")}
    for how, export in exports.items():
        change = weights(load(how)) - start
        assert export.kept == pytest.approx(min(float(change @ update / (update @ update)), 1), abs=1e-3)
        assert export.noise == pytest.approx(float((change - update).norm() / update.norm()), rel=1e-3)
        assert f"keeps {export.kept:.1%} of the update" in Path(how, "README.md").read_text()
    assert exports["auto"].kept > 0.95 and exports["auto"].kept_by_nearest == exports["nearest"].kept < 0.3
    export_model("run", "again")
    assert Path("again/model.safetensors").read_bytes() == Path("auto/model.safetensors").read_bytes()

    # On a GPU, the model that was sampled and scored had its weights rounded to the nearest.
    state = load_state("run/checkpoints/final")
    state["sizes"]["device"] = "cuda"
    save_state(state, "as_on_a_gpu")
    shutil.copyfile("as_on_a_gpu/state.json", "run/checkpoints/final/state.json")
    assert "rounded in the same way" in export_model("run", "gpu").describe_rounding()
    assert Path("gpu/model.safetensors").read_bytes() == Path("nearest/model.safetensors").read_bytes()


@slow
def test_a_small_update_of_an_adapter_that_was_published_in_bf16_survives(model_dir):
    train(model_dir(dtype=torch.bfloat16), "lora.rank=8")
    export_model("run", "published", merged=False)
    shutil.rmtree("run")
    train("published", "train.lr=5e-6")
    export = export_model("run", "exported", merged=False)
    start, trained, exported = (
        torch.cat([tensor.flatten().float() for _, tensor in sorted(load_file(file).items())])
        for file in (Path(folder, "adapter_model.safetensors") for folder in ("published", "run/model", "exported"))
    )
    kept = float((exported - start) @ (trained - start) / (trained - start).square().sum())
    assert kept > 0.8 and export.kept == pytest.approx(min(kept, 1), abs=1e-3) and export.kept_by_nearest < 0.5


def test_weights_that_have_not_moved_are_rounded_to_the_nearest():
    base = tiny.save_model("base")
    policy = LLMPolicy(tiny.config(base))
    with torch.no_grad():
        policy.model.lm_head.weight[0] += 1e-5
    policy.save_model("saved")
    export_model("saved", "exported", dtype="bfloat16", rounding="stochastic", base=base)
    start, exported = load_file("base/model.safetensors"), load_file("exported/model.safetensors")
    changed = [name for name, tensor in exported.items() if not torch.equal(tensor, start[name].bfloat16())]
    assert changed == ["lm_head.weight"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_takes_a_neighbour_and_has_no_bias(dtype):
    step = torch.finfo(dtype).eps
    values = torch.tensor([1 + step / 10, -1 - step * 0.7, 1 - step / 10, 0.5, 0.0])
    rounded = round_stochastically(values.repeat(20_000, 1), dtype, torch.Generator().manual_seed(0)).double()
    assert [len(column.unique()) for column in rounded.T] == [2, 2, 2, 1, 1]
    assert (rounded - values).abs().max() < step and (rounded.mean(0) - values).abs().max() < step / 100


@pytest.mark.parametrize("save", ["adapter", pytest.param("merged", marks=slow)])
def test_lora_is_merged_or_left_apart_also_after_a_move(save, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    trained = train(tiny.save_model("base", "qwen3", torch.bfloat16), LORA, f"lora.save={save}").model
    monkeypatch.chdir("..")
    Path("project").rename("moved")
    export_model("moved/run", "merged")
    assert main(["export", "moved/run", "adapter", "--adapter"]) == 0
    assert not Path("merged/adapter_config.json").exists() and not Path("adapter/config.json").exists()
    assert dtypes("merged") == dtypes("adapter") == {torch.bfloat16}
    for model in load("merged"), PeftModel.from_pretrained(fp32("moved/base"), "adapter"):
        assert_is_trained(model, trained, fp32("moved/base"))

    Path("moved/base").rename("elsewhere")
    with pytest.raises(InputError, match="Name it with --base"):
        export_model("moved/run", "again")
    export_model("moved/run", "again", base="elsewhere")
    assert_is_trained(load("again"), trained, fp32("elsewhere"))


@pytest.mark.parametrize("lora", [[], pytest.param([LORA], marks=slow)])
def test_a_mixture_keeps_its_published_names_and_its_wide_tensors(lora):
    base = tiny.save_model("base", "deepseek_v3", torch.bfloat16)
    published = load_file("base/model.safetensors")
    published = {name: tensor.float() if "correction" in name else tensor.clone() for name, tensor in published.items()}
    save_file(published, "base/model.safetensors", {"format": "pt"})
    trained = train(base, *lora).model
    export_model("run", "exported")
    exported = load_file("exported/model.safetensors")
    assert dtypes("exported") == {torch.bfloat16, torch.float32}
    assert {name: tensor.dtype for name, tensor in exported.items()} == {n: t.dtype for n, t in published.items()}
    assert_is_trained(load("exported"), trained, fp32(base), 0.1)


@pytest.mark.parametrize("lora", [[], pytest.param([LORA], marks=slow)])
def test_a_multimodal_model_keeps_its_tower_and_processor(lora):
    tiny_vision.load_model(tiny_vision.save_model("base")).bfloat16().save_pretrained("base")
    trained = train("base", *lora).model
    export_model("run", "exported")
    assert {path.name for path in Path("base").iterdir()} <= {path.name for path in Path("exported").iterdir()}
    assert "float32" not in Path("exported/config.json").read_text()
    model, start = load("exported"), AutoModelForImageTextToText.from_pretrained("base", dtype=torch.float32)
    torch.testing.assert_close(model.model.vision_model.state_dict(), start.model.vision_model.state_dict())
    assert_is_trained(model, trained, start)


@slow
@pytest.mark.parametrize("lora", [[], [LORA]])
@pytest.mark.parametrize(
    ("architecture", "pack", "settings"), [("qwen3_moe", as_fp8, FP8), ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"})]
)
def test_a_quantised_base_gives_a_plain_model(architecture, pack, settings, lora):
    quantize(lambda folder: tiny.save_model(folder, architecture, torch.bfloat16, intermediate_size=32), pack, settings)
    trained = train("packed", *lora).model
    assert export_model("run", "exported").kept > 0.95 and dtypes("exported") == {torch.bfloat16}
    assert "quantization_config" not in Path("exported/config.json").read_text()
    assert_is_trained(load("exported"), trained, fp32("plain"), 0.1)


@slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_an_adapter_of_an_nf4_base_goes_with_the_quantised_values(architecture, model_dir):
    # On some CPUs, bitsandbytes' own layers need sides that its blocks divide.
    base = model_dir(architecture, dtype=torch.bfloat16, hidden_size=64, intermediate_size=64, head_dim=16)
    trained = train(base, LORA, "model.frozen_dtype=nf4", "lora.save=merged").model
    start = LLMPolicy(load_config("run/config.yaml")).model
    export_model("run", "merged")
    assert_is_trained(load("merged"), trained, start)
    assert (logprobs(fp32("run/model")) - logprobs(trained)).norm() > 0.2 * (logprobs(trained) - logprobs(start)).norm()
    with pytest.raises(InputError, match="trained on their nf4 values"):
        export_model("run/model", "other")
    export_model("run", "adapter", merged=False)
    assert_is_trained(run_code_of_card("adapter"), trained, start, 0.2)  # It computes in bf16.


def run_code_of_card(folder):
    names = {}
    exec(next(token.content for token in card_tokens(folder) if token.info == "python"), names)
    return names["model"]


def card_tokens(folder):
    return MarkdownIt().parse(Path(folder, "README.md").read_text().split("---\n", 2)[2])


def test_a_chosen_checkpoint_has_its_own_weights_and_scores(model_dir):
    held_out = tiny.write_jsonl("test.jsonl", [{"prompt": "7+1=?", "completion": "abh"}])
    train(model_dir(), f"eval.path={held_out}", "eval.every=1", "checkpoint.every=1", "train.steps=8", "train.lr=3e-2")
    losses = {line["train_iter"]: line["loss"] for line in tiny.read_jsonl("run/evals.jsonl")}
    best = min(losses, key=losses.get)
    assert 0 < best < 7
    for source, number in ("run/checkpoints/eval", best), ("run/checkpoints/iteration_7", 7), ("run", 8):
        export_model(source, str(number))
        expected = restored("run", f"iteration_{number}").model
        torch.testing.assert_close(load(str(number)).state_dict(), expected.state_dict(), rtol=0, atol=0)
        card = Path(str(number), "README.md").read_text()
        before, after = card.split("These weights:")
        assert f"after update {number}, in step {number}." in before and f"{losses[0]:.3f}" in before
        assert f"{losses[number]:.3f}" in after and ("too high" in card) == (number == best)

    # A run that was taken further, and then stopped, is ahead of its `model`.
    Path("run/checkpoints/iteration_7").rename("run/checkpoints/iteration_9")
    assert export_model("run", "ahead").weights.endswith("iteration_9")
    with Path("run/checkpoints/iteration_9/tensors.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")
    with pytest.raises(InputError, match="is damaged"):
        export_model("run", "damaged")


@slow
def test_a_second_stage_goes_back_to_the_published_dtype(model_dir):
    train(model_dir(dtype=torch.bfloat16))
    Path("run").rename("first")
    train("first/model")
    assert export_model("run", "exported").dtype == "bfloat16"
    assert "by way of an earlier run" in Path("exported/README.md").read_text()


@pytest.mark.parametrize(
    ("fixture", "run", "checkpoint"),
    [
        ("v1", "run", "final"),
        ("v2/upgrade", "mixture", "iteration_1"),
        pytest.param("v2/upgrade", "wrapper", "iteration_1", marks=slow),
        ("v2/loop", "replay", "final"),
        ("v1", "run", "sharded"),
    ],
)
def test_stored_runs_are_exported(fixture, run, checkpoint):
    shutil.copytree(FIXTURES / "v1/base", "base")
    shutil.copytree(FIXTURES / fixture, ".", dirs_exist_ok=True)
    if checkpoint == "sharded":
        shutil.copytree(FIXTURES / "v2/checkpoint", "run/checkpoints/sharded")
    export_model(f"{run}/checkpoints/sharded" if checkpoint == "sharded" else run, "exported")
    cfg = load_config(f"{run}/config.yaml", ["lora.target_modules=all-linear"] if run == "mixture" else [])
    policy = LLMPolicy(cfg)
    policy.load_state_dict(load_state(f"{run}/checkpoints/{checkpoint}"))
    exported = load("exported", attn_implementation="eager")
    if run == "replay":  # Its weights have not moved.
        torch.testing.assert_close(exported.state_dict(), policy.model.state_dict())
    else:
        assert_is_trained(exported, policy.model, LLMPolicy(cfg).model, 0.01)


def test_the_card_tells_of_the_run_and_of_nothing_private(model_dir, tmp_path, monkeypatch):
    secret, prompt = "correct-horse-9", "```\n---\n# a <script>b</script>\n\x1b[2J````"
    monkeypatch.setenv("SERVICE_TOKEN", secret)
    Path("mine.py").write_text("def reward(completions, **_):\n    return [len(text) % 2 for text in completions]\n")
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(4))
    args = {"api_key": secret, "other": "${env:SERVICE_TOKEN}", "host": "intranet.example", "scale": 2}
    settings = {"data.path": rows, "data.system_prompt": prompt, "eval.sets": [{"path": rows, "name": "a|`b`"}]}
    settings |= {"reward": [{"name": f"{tmp_path}/mine.py:reward", "args": args}], "train.steps": 1}
    recipes.train(load_config(tiny.config(model_dir()).model_dump(exclude_unset=True) | settings))
    Path("mine.py").unlink()
    monkeypatch.delenv("SERVICE_TOKEN")
    name = "<b>[x](y)*"
    export_model("run", name)

    for path, content in files(name).items():
        for private in (secret, "intranet", str(tmp_path.parent), "\x1b" if path.suffix != ".safetensors" else secret):
            assert private.encode() not in content, path
    card = Path(name, "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["library_name"] == "transformers" and "base_model" not in card
    tokens = card_tokens(name)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"} and inline[0].content == name
    assert [token.info for token in tokens if token.type == "fence"] == ["text", "text", "python", "yaml"]
    shown = yaml.safe_load(tokens[-1].content)
    assert shown["data.system_prompt"] == prompt and shown["data.path"] == "rows.jsonl"
    assert shown["algorithm.name"] == "grpo" and shown["rollout.samples_per_prompt"] == 4
    assert shown["reward"][0]["name"] == "mine.py:reward" and shown["reward"][0]["args"]["scale"] == 2
    last = tiny.read_jsonl("run/evals.jsonl")[-1]
    assert f"95% interval {last['mean@1_low']:.3f} to {last['mean@1_high']:.3f}" in card.split("These weights:")[1]
    assert "4 of 4 are training data" in card
    torch.testing.assert_close(logprobs(run_code_of_card(name)), logprobs(fp32("run/model")))


@slow
def test_a_hub_model_is_named_as_the_base(model_dir, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--someone--tiny_model"
    shutil.copytree(model_dir(dtype=torch.bfloat16), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    train("someone/tiny_model", LORA)
    for merged, relation in (True, "finetune"), (False, "adapter"):
        assert export_model("run", relation, merged=merged).dtype == "bfloat16"
        header = yaml.safe_load(Path(relation, "README.md").read_text().split("---\n")[1])
        assert (header["base_model"], header["base_model_relation"]) == ("someone/tiny_model", relation)
        assert not any(str(tmp_path).encode() in content for content in files(relation).values())
    assert (
        json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"] == header["base_model"]
    )


def test_a_script_without_loggers_is_exported_with_its_settings(make_cfg):
    cfg = make_cfg("data.system_prompt=abc", "train.lr=1e-2")
    policy = LLMPolicy(cfg)
    tiny.run_loop(cfg, policy, extra=[mw.CkptSaver(policy, "run")])
    assert not Path("run/config.yaml").exists()
    export_model("run", "exported")
    assert yaml.safe_load(Path("exported/ding_llm.yaml").read_text())["data"]["system_prompt"] == "abc"


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weights": {}}, "not the checkpoint of an LLMPolicy"),
        ({"model": {}, "own_parts": {"tokenizer": "1f"}}, "that a script gave its policy"),
        ({"model": {"lm_head.weight": torch.zeros(1)}}, "does not fit"),
    ],
)
def test_a_checkpoint_that_the_base_does_not_explain_is_refused(state, message):
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)
    save_state(state, "run/checkpoints/final")
    with pytest.raises(InputError, match=message):
        export_model("run", "exported")


def test_nothing_is_overwritten_and_no_half_export_is_left(monkeypatch, capsys):
    policy = train(tiny.save_model("base", dtype=torch.bfloat16))
    Path("empty").mkdir()
    export_model("run", "empty")
    Path("base").rename("elsewhere")
    with torch.no_grad():
        policy.model.lm_head.weight[0, 0] = 1e6
    policy.save_model("large")
    before = files("."), sorted(Path().iterdir())
    for words, message in {
        "run empty --base elsewhere": "holds something already",
        "run rows.jsonl --base elsewhere": "holds something already",
        "run new": "Name it with --base, or choose a --dtype",
        "run new --base ./gone": "is no longer at ./gone",
        "run new --adapter": "no LoRA adapter",
        "run new lora.save=merged": "no settings",
        "./gone new": "does not exist",
        "large new --dtype float16": "beyond the range",
    }.items():
        assert main(["export", *words.split()]) == 2
        assert message in capsys.readouterr().err

    for error, status in (OSError(28, "No space left on device"), 1), (KeyboardInterrupt(), 130):

        def fail(*args, error=error):
            assert list(Path().glob(".new*/model.safetensors")) and not Path("new").exists()
            raise error

        with monkeypatch.context() as patch:
            patch.setattr(exporting, "model_card", fail)
            assert main(["export", "run", "new", "--base", "elsewhere"]) == status
    assert "resume" not in capsys.readouterr().err
    assert (files("."), sorted(Path().iterdir())) == before

    export = export_model("run", "new", dtype="bfloat16")
    assert (export.rounding, export.kept) == ("stochastic", None) and "not known" in export.describe_rounding()
