"""`chat` and `export` on the run of a script that gave its policy a model or a tokenizer."""

import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.framework import OfflineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.trained import export_model, exporting
from ding_llm.trained.chat import Chat
from ding_llm.trained.saved import SavedModel

slow = pytest.mark.slow


def train(path, *settings, **parts):
    cfg = mw.ding_init(tiny.config(path, "algorithm.name=sft", "train.lr=2e-5", *settings))
    tokenizer = tiny.make_tokenizer(tiny.TEMPLATE.replace("{{ bos_token }}", "abc"))
    policy = LLMPolicy(cfg, tokenizer=tokenizer, **parts)
    with task.start(ctx=OfflineRLContext()):
        task.use(mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg, [{"prompt": "1+1=?", "completion": "abc"}])))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.run(max_step=1)
    return policy


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().float()


def weights_in(folder):
    return weights(AutoModelForCausalLM.from_pretrained(folder))


def assert_chats_like(policy, path):
    chat = Chat(SavedModel.find(path), ["rollout.temperature=0"])
    prompt = chat.answer("1+1=?").prompt
    assert prompt[:3] == tiny.ids("abc")
    tokens = torch.tensor([prompt])
    tiny.assert_close(chat.policy.model(tokens).logits, policy.model(tokens).logits, 1e-5)


@pytest.mark.parametrize("names_path", [True, pytest.param(False, marks=slow)])
def test_a_given_model_keeps_its_dtype_and_its_update_whatever_model_path_holds(names_path, model_dir):
    model = AutoModelForCausalLM.from_pretrained(model_dir(seed=1, dtype=torch.bfloat16))
    start = weights(model)
    policy = train(model_dir() if names_path else None, model=model)
    assert_chats_like(policy, "run")
    with pytest.raises(InputError, match="needs the model that a script gave"):
        Chat(SavedModel.find("run/checkpoints/final"))

    shutil.rmtree("run/checkpoints")
    export = export_model("run", "exported")
    update = weights(model) - start
    assert (export.dtype, export.kept) == ("bfloat16", None)
    assert (weights_in("exported") - start) @ update / (update @ update) > 0.8
    assert AutoTokenizer.from_pretrained("exported").chat_template == policy.tokenizer.chat_template
    assert "its own model and tokenizer" in Path("exported/README.md").read_text()
    assert not Path("exported/own_parts.json").exists()


@slow
@pytest.mark.parametrize("settings", [(), ("lora.rank=2", "lora.save=merged")])
def test_the_adapter_of_a_given_model_is_merged_and_never_counts_as_rounded_by_the_run(
    settings, model_dir, monkeypatch
):
    model = AutoModelForCausalLM.from_pretrained(model_dir(seed=1, dtype=torch.bfloat16))
    if not settings:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"]))
    assert_chats_like(train(model_dir(), "train.lr=1e-2", *settings, model=model), "run")
    monkeypatch.setattr(exporting, "load_state", lambda *args, **kwargs: {"sizes": {"device": "cuda"}})
    export = export_model("run", "exported")
    assert (export.dtype, export.rounding) == ("bfloat16", "stochastic")
    tiny.assert_close(weights_in("exported"), weights_in("run/model"), 0.01)


@pytest.mark.parametrize("settings", [(), pytest.param(("lora.rank=2", "lora.save=merged"), marks=slow)])
def test_a_checkpoint_is_opened_with_the_given_tokenizer(settings, model_dir):
    policy = train(model_dir(), "train.lr=1e-2", *settings)
    assert_chats_like(policy, "run/checkpoints/final")
    export_model("run" if settings else "run/checkpoints/final", "exported")
    assert_chats_like(policy, "exported")

    tiny.make_tokenizer().save_pretrained("run/tokenizer")
    with pytest.raises(InputError, match="needs the tokenizer that a script gave"):
        export_model("run/checkpoints/final", "other")
