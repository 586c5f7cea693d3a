"""A script gets the command's checks, and DI-engine's imports work."""

import importlib
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import tiny

from ding_llm import InputError, recipes
from ding_llm import middleware as mw
from ding_llm.data import collate
from ding_llm.framework import EventLoop, OnlineRLContext, task
from ding_llm.policies import LLMPolicy


def run_script(cfg, refills=False):
    policy, buffer = LLMPolicy(cfg), mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        collect = mw.problem_fetcher(cfg, tiny.rows()), mw.rollout_collector(cfg, policy)
        collect += (mw.reward_mapper(cfg, tiny.share_of_a),)
        for step in [mw.group_refiller(cfg, *collect)] if refills else collect:
            task.use(step)
        task.use(mw.advantage_estimator(cfg)).use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer)).use(mw.trainer(cfg, policy))
        task.run(max_step=1)
    return policy


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.name=dapo", "group_refiller"),
        ("buffer.input_save_path=saved.jsonl", "experience_operators"),
        ("data.rollouts_path=earlier", "rollout_replayer"),
        ("train.batches_per_step=2", "OffPolicyLearner"),
        ("algorithm.teacher_path=teacher", "algorithm.teacher_path has no effect"),
        ("train.groups_per_batch=1", "pile up"),
    ],
)
def test_a_setting_that_the_chain_would_ignore_is_refused(setting, message, make_cfg):
    with pytest.raises(InputError, match=message):
        run_script(make_cfg(setting))


def test_a_chain_that_follows_its_settings_runs_and_is_told_what_it_leaves_out(make_cfg, caplog):
    assert run_script(make_cfg("algorithm.name=dapo", "checkpoint.every=1", "critic.lr=1"), refills=True).version == 1
    assert "no middleware for checkpoint.every" in caplog.text and "settings of critic have no effect" in caplog.text


def test_a_step_collector_is_not_told_that_its_own_setting_has_no_effect(make_cfg, caplog):
    tiny.write_jsonl("rows.jsonl", tiny.rows())
    cfg = make_cfg("data.path=rows.jsonl", "rollout.env_steps_per_collect=2")
    policy, buffer = LLMPolicy(cfg), mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.StepCollector(cfg, policy)).use(mw.reward_mapper(cfg, tiny.share_of_a))
        task.use(mw.advantage_estimator(cfg)).use(mw.data_pusher(cfg, buffer))
        task.use(mw.OffPolicyLearner(cfg, policy, buffer))
        task.run(max_step=1)
    assert policy.version == 1
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("run", "settings"),
    [
        (recipes.train, ["data.path=rows.jsonl", "eval.sets=[{path: held_out.jsonl}]"]),
        (recipes.train, ["data.path=rows.jsonl", "algorithm.name=sft"]),
        (recipes.train, ["data.tasksets=[{path: rows.jsonl, reward: length}]", "eval.sets=[{path: held_out.jsonl}]"]),
        (recipes.evaluate, ["data.path=rows.jsonl", "distributed.collectors=1"]),
        (run_script, []),
    ],
)
def test_a_run_leaves_the_users_config_as_it_was(run, settings, make_cfg):
    rows = tiny.rows(4)
    tiny.write_jsonl("rows.jsonl", rows[:2])
    tiny.write_jsonl("held_out.jsonl", rows[2:])
    cfg = make_cfg(*settings)
    before = cfg.model_copy(deep=True)
    run(cfg)
    assert cfg == before
    assert cfg.model_dump(exclude_unset=True) == before.model_dump(exclude_unset=True)


def test_a_function_of_the_users_may_stand_in_for_a_middleware(make_cfg, caplog):
    cfg = make_cfg("algorithm.name=dapo")
    assert len(tiny.run_loop(cfg, LLMPolicy(cfg))) == 1
    assert "Refills need the middleware group_refiller" in caplog.text


@pytest.mark.parametrize("name", ["optimizer", "lr", "advantage_fn", "cfg", "model", "tokenizer"])
def test_what_a_policy_would_ignore_cannot_be_set(name, make_cfg):
    with pytest.raises(AttributeError, match=name):
        setattr(LLMPolicy(make_cfg()), name, object())


@pytest.mark.parametrize(
    ("section", "key", "value"), [("algorithm", "kl_coef", 1), ("lora", "rank", 2), ("train", "weight_decay", 0.1)]
)
def test_a_change_to_a_key_that_the_policy_has_read_is_refused(section, key, value, make_cfg):
    policy, batch = LLMPolicy(make_cfg()), collate(tiny.experiences())
    policy.forward(batch)
    policy.cfg.train.lr = 0.5
    assert policy.forward(batch)["lr"] == 0.5
    setattr(getattr(policy.cfg, section), key, value)
    with pytest.raises(InputError, match=f"{section}.{key} changed"):
        policy.forward(batch)


def test_a_reward_that_takes_the_place_of_the_configs_is_said(make_cfg, caplog):
    run_script(make_cfg("reward=exact_match"))
    assert "not the config's" in caplog.text


@pytest.mark.parametrize("policy", [Mock(), SimpleNamespace(version="v2")])
def test_the_trainer_counts_versions_for_a_policy_whose_own_is_no_number(policy):
    policy.forward, ctx = lambda data: {"total_loss": 0.5}, OnlineRLContext(train_data=[1])
    mw.trainer({}, policy)(ctx)
    assert (ctx.train_iter, ctx.policy_version) == (1, 1)


def test_di_engines_imports(make_cfg):
    from ding_llm.framework import ding_init
    from ding_llm.framework.middleware import CkptSaver, StepCollector
    from ding_llm.framework.middleware.functional.trainer import trainer
    from ding_llm.framework.parallel import Parallel
    from ding_llm.framework.task import Role
    from ding_llm.framework.wrapper import StepTimer

    for imported in (ding_init, CkptSaver, StepCollector, trainer, StepTimer):
        assert imported is getattr(mw, imported.__name__)
    framework = importlib.import_module("ding_llm.framework")
    assert (framework.task, framework.Role, framework.Parallel) == (task, Role, Parallel)
    with pytest.raises(ImportError):
        from ding_llm.framework.middleware import eps_greedy_handler  # noqa: F401
    policy = LLMPolicy(make_cfg())
    assert policy.collect_mode is policy.eval_mode is policy


def test_event_loop():
    loop, heard = EventLoop.get_event_loop("test"), []
    assert EventLoop.get_event_loop("test") is loop
    loop.on("count", heard.append)
    loop.once("count", lambda number: heard.append(-number))
    loop.emit("count", 1)
    loop.emit("count", 2)
    loop.off("cou*")
    assert not loop.listened("count")
    loop.on("fail", lambda: 1 / 0)
    loop.emit("fail")
    with pytest.raises(ZeroDivisionError):
        loop.stop()
    assert heard == [1, -1, 2] and EventLoop.get_event_loop("test") is not loop
