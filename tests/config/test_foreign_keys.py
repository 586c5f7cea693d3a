"""A key of TRL or verl is answered with its true counterpart. The tests of the names page check that those exist."""

from collections import Counter
from pathlib import Path

import pytest

from ding_llm import InputError
from ding_llm.config import load_config
from ding_llm.config.foreign_keys import TRL, VERL
from ding_llm.config.schema import NEUTRAL_SAMPLING, all_keys


def refusal(source, *overrides):
    with pytest.raises(InputError) as error:
        load_config(source, overrides)
    return str(error.value)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("data.max_response_length", "That is verl's name. Did you mean 'rollout.max_new_tokens'?"),
        ("+data.max_response_length", "'rollout.max_new_tokens'"),
        ("rollout.max_response_length", "'rollout.max_new_tokens'"),
        ("max_prompt_length", "'data.max_prompt_tokens'"),
        ("rollout.n", "'rollout.samples_per_prompt'"),
        ("actor_rollout_ref.actor.ppo_mini_batch_size", "'train.minibatches'? It counts the updates, not the prompts"),
        ("actor_rollout_ref.actor.fsdp_config.param_offload", "no counterpart, so remove it. `distributed.learners`"),
        ("actor_rollout_ref.rollout.val_kwargs.do_sample", "'eval.samples_per_prompt'"),
        ("critic.optim.lr", "'critic.lr'"),
        ("critic.optim.weight_decay", "the critic has the policy's settings"),
        (
            "reward.custom_reward_function.path",
            "'reward'? Write `file.py:compute_score`. The function works unchanged.",
        ),
        ("generation_batch_size", "That is TRL's name. Did you mean 'rollout.prompts_per_step'? It counts prompts"),
        ("train.gradient_accumulation_steps", "no counterpart, so remove it. None is needed"),
        ("algorithm.beta", "'algorithm.kl_coef' or 'algorithm.loss_args.beta'"),
        ("training_args.learning_rate", "'train.lr'"),
        ("critic.learning_rate", "'critic.lr'"),
        ("eval.num_generations", "'eval.samples_per_prompt'"),
        ("rollout.val_kwargs.n", "'eval.samples_per_prompt'"),
        ("rollout.val_kwargs.temperature", "'eval.temperature'"),
        ("actor.optim.lr", "'train.lr'"),
        ("evaluation.temperature", "'eval.temperature'"),
        ("evl.top_p", "'eval.top_p'"),
        ("sampling.temperature", "'rollout.temperature'"),
        ("lora.r", "'lora.rank'"),
    ],
)
def test_the_advice_is_the_true_counterpart(key, advice):
    message = refusal(None, f"{key}=1")
    assert message.startswith(f"Unknown config key {key!r}. ") and advice in message


@pytest.mark.parametrize(("library", "rows"), [("TRL", TRL), ("verl", VERL)], ids=["TRL", "verl"])
def test_every_key_gets_its_own_row(library, rows):
    assert max(Counter(key for row in rows for key in row.theirs).values()) == 1
    own = all_keys()
    for theirs, ours, _ in rows:
        for index, key in enumerate(theirs):
            expected = [ours[index]] if len(ours) == len(theirs) else ours
            if key in own:
                assert expected == [key], "This key is accepted, so it must mean the same here."
            elif key not in NEUTRAL_SAMPLING:
                message = refusal({key: 1})
                assert f"{library}'s name" in message and "](" not in message
                assert all(repr(name) in message for name in expected)
                assert ("Did you mean" in message) == bool(expected)


def test_a_file_a_dict_and_a_command_line_get_a_line_for_each_key():
    Path("verl.yaml").write_text(
        "data: {train_batch_size: 512, prompt_key: prompt}\n"
        "actor_rollout_ref:\n  actor:\n    optim.lr: 1e-6\n    optim: {betas: [0.9, 0.99]}\n  rollout: {n: 5}\n"
        "trainer: {total_epochs: 2, steps: 3}\nlora_r: 8\n"
    )
    settings = {
        "data.train_batch_size": ("512", "rollout.prompts_per_step"),
        "actor_rollout_ref.actor.optim.lr": ("1e-6", "train.lr"),
        "actor_rollout_ref.actor.optim.betas": ("[0.9, 0.99]", "train.betas"),
        "actor_rollout_ref.rollout.n": ("5", "rollout.samples_per_prompt"),
        "trainer.total_epochs": ("2", "data.epochs"),
        "trainer.steps": ("3", "train.steps"),
        "lora_r": ("8", "lora.rank"),
    }
    message = refusal("verl.yaml")
    for line, (key, (_, ours)) in zip(message.splitlines(), settings.items(), strict=True):
        assert repr(key) in line and f"Did you mean {ours!r}?" in line
    assert refusal({key: value for key, (value, _) in settings.items()}) == message
    assert refusal(None, *(f"{key}={value}" for key, (value, _) in settings.items())) == message


def test_keys_without_a_counterpart_share_a_line_and_show_no_value():
    message = refusal({"actor_rollout_ref": {f"option_{index}": "hunter2" for index in range(50)}})
    assert "and 46 more" in message and "\n" not in message and "hunter2" not in message and "mean" not in message


def test_an_entry_of_a_list_keeps_its_own_keys():
    assert "Did you mean 'seeds'?" in refusal({"data.tasksets": [{"seed": 1}]})
