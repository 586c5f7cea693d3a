"""Operators, the two pipelines, and the buffer system in a running loop."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import tiny

from ding_llm import InputError, buffer
from ding_llm import middleware as mw
from ding_llm._core.child_process import ChildProcess
from ding_llm.buffer import data_juicer_worker
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.data import Experience, Problem
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy


def replies(**groups):
    return [
        Experience([1, 2], [0, 1], group=name, reward=reward, problem=Problem("p", index=index, taskset=index % 2))
        for index, (name, rewards) in enumerate(groups.items())
        for reward in rewards
    ]


def rewards(experiences):
    return [row.reward for row in experiences]


def test_filters_add_their_counts():
    ctx = OnlineRLContext(trajectories=replies(a=[0.1] * 3, b=[1, None, 0, -1], c=[5], d=[0.5, 0.52]))
    mw.experience_operators({}, [buffer.RewardSTDFilter(0.01 + 1e-9), buffer.RewardFilter()])(ctx)
    assert rewards(ctx.trajectories) == [1, 0] and ctx.info_for_logging["experience_pipeline/filtered_count"] == 8
    assert buffer.RewardSTDFilter().process(replies(a=[0.1] * 3)) == ([], {"filtered_count": 3})


def test_shaping_applies_each_step_in_order_and_counts_what_it_skips():
    steps = [{"stats_key": "x", "op_type": op, "weight": 2} for op in ("ADD", "MUL", "SUB", "DIV")]
    given = replies(a=[1, 1, None, 1])
    given[0].info["x"], given[1].info["x"], given[2].info["x"] = 1, 0, 1
    metrics = buffer.RewardShapingMapper(steps).process(given)[1]
    assert rewards(given) == [((1 + 2) * 2 - 2) / 2, 0, None, 1] and given[0].raw_reward == 1
    assert metrics == {"reward_diff/mean": 0, "reward_diff/min": -1, "reward_diff/max": 1, "shaping_skipped_count": 5}


def test_pass_rates():
    metrics = buffer.PassRateCalculator().process(
        replies(a=[0, 0], b=[1, 0, None], c=[1, 1], d=[1] + [0] * 15, e=[None])
    )[1]
    assert metrics.pop("selector_metric") == {
        0: {"indices": [0, 2], "values": [0, 1]},
        1: {"indices": [1, 3], "values": [0.5, 1 / 16]},
    }
    assert list(metrics.values()) == [0.5, 0.75, 0.75, 0.5, 0.75, 0.25]
    assert buffer.PassRateCalculator().process([])[1]["selection/valid_ratio"] == 0


@pytest.mark.parametrize(
    ("name", "args", "words"),
    [
        ("reward_filtr", {}, "Did you mean 'reward_filter'"),
        ("reward_shaping_mapper", {"reward_shaping_configs": [{"stats_key": "x", "op_type": "POW"}]}, "op_type"),
        ("data_juicer", {}, "needs operators"),
        ("data_juicer", {"service_config": {"server_url": "http://127.0.0.1:1"}}, "service_config"),
    ],
)
def test_bad_operator_is_explained(name, args, words):
    with pytest.raises(ValueError, match=words):
        buffer.ExperienceOperator.create_operators([{"name": name, "args": args}])


@pytest.mark.parametrize(("saved", "table"), [("input.jsonl", "experiences"), ("sqlite:///input.db", "pipeline_input")])
def test_experience_pipeline(saved, table):
    operators = [{"name": "pass_rate_calculator"}, {"name": "reward_std_filter"}]
    cfg = load_config({"buffer": {"operators": operators, "input_save_path": saved, "name": f"into_{table}"}})
    pipeline = buffer.ExperiencePipeline(cfg)

    async def work():
        await pipeline.prepare()
        metrics = await pipeline.process(replies(a=[1, 0], b=[1, 1]))
        await pipeline.close()
        return metrics

    metrics = asyncio.run(work())
    assert (metrics["experience_pipeline/experience_count"], metrics["experience_pipeline/filtered_count"]) == (2, 2)
    assert (
        metrics["selector_metric"][1]["values"] == [1]
        and "time/experience_pipeline/operator/2_GRPOGroupedAdvantage" in metrics
    )
    assert [rewards(stored) for stored in buffer.StoredRollouts(saved, table)] == [[1, 0], [1, 1]]
    reader = buffer.get_input_buffers(buffer.ExperiencePipelineConfig(inputs={"x": pipeline.config.output}))["x"]
    assert [row.advantages[1] for row in reader.read(9)] == pytest.approx([0.5**0.5, -(0.5**0.5)], abs=1e-5)


# Data-Juicer


@pytest.mark.slow
def test_data_juicer_filters_replies_and_its_statistics_shape_rewards():
    given = replies(a=[1] * 4)
    for row, text in zip(given, ["a fine reply", "no", "!!!! ???? ....", "a fine reply"], strict=True):
        row.completion = text
    filters = [
        {"text_length_filter": {"min_len": 5}},
        {"alphanumeric_filter": {"min_ratio": 0.5}},
        {"document_deduplicator": None},
    ]
    shaping = {"reward_shaping_configs": [{"stats_key": "text_len", "op_type": "SUB", "weight": 0.01}]}
    configs = [
        {"name": "data_juicer", "args": {"operators": filters}},
        {"name": "reward_shaping_mapper", "args": shaping},
    ]
    step, ctx = mw.experience_operators({"buffer.operators": configs}), OnlineRLContext(trajectories=given)
    step(ctx)
    step.close()
    assert (
        ctx.trajectories == given[:1]
        and given[0].reward == 0.88
        and given[0].info["alnum_ratio"] == pytest.approx(10 / 12)
    )
    assert "data_juicer" not in sys.modules and step._operators[0]._juicer._process.poll() is not None


@pytest.mark.slow
def test_task_pipeline_cleans_filters_and_ranks():
    texts = ["what??? is!!! it", "hm", "plainwords  ", "some more words", "toohard"]
    tiny.write_jsonl(
        "a.jsonl", [{"question": text, "answer": f"00{index}", "level": index} for index, text in enumerate(texts)]
    )
    process = [
        {"whitespace_normalization_mapper": None},
        {"specified_numeric_field_filter": {"field_key": "level", "max_value": 3}},
        {"text_length_filter": {"min_len": 5}},
        {"alphanumeric_filter": {"min_ratio": 0}},
    ]
    Path("juicer.yaml").write_text(json.dumps({"process": process}))
    config = buffer.TaskPipelineConfig(config_path="juicer.yaml", inputs=["a.jsonl"], output={"path": "out"}, top_k=2)
    assert buffer.check_and_run_task_pipeline(config) == {"sample_num": 2}
    assert tiny.read_jsonl("out/output.jsonl") == [
        {"question": "plainwords", "answer": "002", "level": 2, "priority": 1},
        {"question": "some more words", "answer": "003", "level": 3, "priority": pytest.approx(13 / 15)},
    ]
    with pytest.raises(InputError, match="exists already"):
        buffer.TaskPipeline(config)


@pytest.mark.slow
def test_data_juicer_installs_nothing_and_explains_bad_operators():
    """One child for all cases, as each takes seconds to start. A failed set-up leaves it ready for another."""
    cases = {
        "no argument 'min_length'": {"text_length_filter": {"min_length": 1}},
        "'text_length_filter'": {"text_lenght_filter": {}},
        "would edit text": {"clean_links_mapper": {}},
        "pip install simhash": {"document_simhash_deduplicator": {}},
    }
    requests = [{"operators": [operator], "processes": 1, "edits_allowed": False} for operator in cases.values()]
    requests.append({"texts": [{"text": "a b c d e f g h"}], "columns": None, "images": None})
    before = sorted(Path(pytest.__file__).parents[1].iterdir())
    child = ChildProcess(Path(data_juicer_worker.__file__))
    answers = "".join(child.request(json.dumps(request), 200) for request in requests)
    child.close()
    assert all(words in answers for words in cases), answers
    assert sorted(Path(pytest.__file__).parents[1].iterdir()) == before


def test_guard_stops_an_installer_that_an_operator_starts_by_itself():
    code = (
        "import runpy, subprocess, sys\n"
        f"sys.addaudithook(runpy.run_path({data_juicer_worker.__file__!r})['forbid_installs'])\n"
        "subprocess.run(['echo', 'harmless']); subprocess.run(['echo', 'pip', 'install', 'x'])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert result.stdout == "harmless\n" and "Nothing is installed at run time" in result.stderr


def test_scores_and_top_k_need_no_statistics():
    assert buffer.quality_score({"alnum_ratio": 0.8, "word_rep_ratio": 0.4}) == pytest.approx(0.7)
    assert buffer.difficulty_score({"perplexity": 30, "lang_score": 0.9}, (10, 50)) == pytest.approx(0.3)
    assert buffer.difficulty_score({"perplexity": 30}, (30, 30)) == buffer.quality_score({}) == 0
    rows = [{"prompt": "a", "consumed_cnt": 1}, {"prompt": "b"}, {"prompt": "c"}, {"prompt": "d", "priority": "5"}]
    assert [problem.prompt for problem in buffer.load_tasksets({"data.pipeline.top_k": 3}, rows)[0].dataset] == list(
        "dbc"
    )
    assert buffer.check_and_run_task_pipeline({}) == {}


# In the loop


@pytest.fixture
def train(model_dir):
    def run(*settings, out="run", code=0):
        sizes = ["rollout.prompts_per_step=2", "rollout.max_new_tokens=6", "train.lr=1e-2", "train.steps=10"]
        data = (
            []
            if "rollouts_path" in str(settings)
            else [f"data.path={tiny.write_jsonl('data.jsonl', tiny.rows())}", "reward=tiny:share_of_a"]
        )
        assert (
            main(["train", f"model.path={model_dir()}", "model.device=cpu", f"out={out}", *sizes, *data, *settings])
            == code
        )
        return code or tiny.read_jsonl(f"{out}/metrics.jsonl")

    return run


def test_sql_buffer_trains_as_the_queue_does(train, postgres_url):
    settings = ["rollout.prompts_per_step=1", "train.steps=3"]
    expected = [line["grad_norm"] for line in train(*settings)]
    assert [line["grad_norm"] for line in train(*settings, "buffer.storage_type=sql", out="lite")] == expected
    assert sqlite3.connect("lite/buffer.db").execute("SELECT count(*), min(consumed) FROM experiences").fetchone() == (
        24,
        1,
    )
    history = train(*settings, "buffer.storage_type=sql", f"buffer.path={postgres_url}", out="server")
    assert [line["grad_norm"] for line in history] == expected
    assert postgres_url.split(":")[2].partition("@")[0] not in Path("server/config.yaml").read_text()


@pytest.mark.parametrize("storage", ["queue", "sql"])
def test_replay_trains_on_groups_again_within_the_staleness_bound(storage, train):
    history = train(
        "buffer.replay.enable=true",
        f"buffer.storage_type={storage}",
        "train.batches_per_step=2",
        "buffer.max_staleness=3",
    )
    assert history[-1]["reward"] > history[0]["reward"] + 0.3
    assert (history[-1]["train_iter"], history[-1]["buffer/reused_groups"]) == (20, 20)
    assert all(0 < line["staleness"] <= 3 and line["ppo_kl"] != 0 for line in history if line["groups_with_signal"])


def test_replay_stops_training_on_old_data_when_the_collector_stalls(make_cfg):
    cfg = make_cfg("buffer.replay.enable=true", "buffer.max_staleness=2")
    policy, store, seen = LLMPolicy(cfg), mw.experience_buffer(cfg), []

    def collect_once(ctx):
        ctx.trajectories = [] if ctx.total_step else policy.rollout([Problem("a"), Problem("b")])
        for row in ctx.trajectories:
            row.advantages = row.action_mask * 1.0

    with task.start(ctx=OnlineRLContext()):
        for step in (
            collect_once,
            mw.data_pusher(cfg, store),
            mw.offpolicy_data_fetcher(cfg, store),
            mw.trainer(cfg, policy),
        ):
            task.use(step)
        task.use(lambda ctx: seen.append(ctx.train_output and ctx.train_output["staleness"])).run(5)
    assert seen == [0, 1, 2, None, None] and task.ctx.info_for_logging["buffer/stale_groups"] == 2


def test_slow_learner_drops_and_counts_stale_groups(train, caplog):
    history = train("train.groups_per_batch=1", "buffer.max_staleness=2")
    assert max(line["staleness"] for line in history) == 2 and "gone stale unused" in caplog.text
    left = int(next(message for message in caplog.messages if "still in the buffer" in message).split()[0])
    assert history[-1]["train_iter"] + history[-1]["buffer/stale_groups"] + left == 20


@pytest.mark.parametrize("source", ["run", "copy.jsonl", "sqlite:///copy.db"])
def test_stored_rollouts_can_be_trained_on_later(source, train, caplog):
    train("train.lr=0", "rollout.temperature=1.2", *([] if source == "run" else [f"buffer.path={source}"]))
    history = train(
        f"data.rollouts_path={source}", "algorithm.name=topr", "train.steps=null", "data.epochs=2", out="later"
    )
    assert len(history) == 20 and history[0]["logprob_gap"] < 1e-5 and "staleness" not in history[0]
    policy = LLMPolicy(tiny.config("later/model"))
    assert fmean(tiny.share_of_a([row.completion for row in policy.rollout([Problem("1+0=?")], 16)])) > 0.1
    assert "differ by" not in caplog.text and not Path("later/rollouts.jsonl").exists()


def test_rollouts_of_another_tokenizer_are_refused(train, capsys):
    tiny.write_jsonl(
        "other.jsonl", [{"tokens": [1, 9, 9], "action_mask": [0, 1, 1], "completion": "hello", "reward": 1}]
    )
    train("data.rollouts_path=other.jsonl", code=2)
    assert "mean other text" in capsys.readouterr().err


def test_stored_rollouts_choose_no_reward_and_are_shaped_once():
    shaping = [{"name": "reward_shaping_mapper", "args": {"reward_shaping_configs": [{"stats_key": "x"}]}}]
    cfg, (reply,) = {"buffer.operators": shaping, "rollout.prompts_per_step": 1}, replies(a=[1])
    reply.info["x"], reply.problem.settings = 10, {"reward_fn": "gone.py:f"}
    mw.experience_operators(cfg)(OnlineRLContext(trajectories=[reply]))
    buffer.FileStorage({"path": "a.jsonl"}).write([reply])
    for scoring, expected in (([], 11), ([mw.reward_mapper(cfg, lambda completions: [2])], 12)):
        ctx = OnlineRLContext()
        for step in (mw.rollout_replayer(cfg, "a.jsonl"), *scoring, mw.experience_operators(cfg)):
            step(ctx)
        assert (rewards(ctx.trajectories), ctx.trajectories[0].raw_reward) == ([expected], expected - 10)


@pytest.mark.parametrize(("name", "schema"), [("grpo", None), ("sft", "sft"), ("dpo", "dpo")])
def test_training_rows_can_come_from_a_table(name, schema, model_dir):
    rows = [{"prompt": letter, "answer": 1, "chosen": "1", "rejected": "2"} for letter in "abc"]
    config = {
        "name": schema or "tasks",
        "storage_type": "sql",
        "path": "sqlite:///a.db",
        "schema_type": schema,
        "tokenizer_path": model_dir(),
    }
    (buffer.SQLExperienceStorage if schema else buffer.SQLTaskStorage).load_from_dataset(rows, config)
    settings = [f"algorithm.name={name}", "data.path=sqlite:///a.db", "rollout.max_new_tokens=2", "out=run"]
    assert main(["train", f"model.path={model_dir()}", "model.device=cpu", *settings]) == 0
    (metrics,) = tiny.read_jsonl("run/metrics.jsonl")
    assert metrics["epoch"] == 1 and metrics["loss"] is not None


def test_pipeline_feeds_the_buffer_of_a_loop_whose_learner_saves_it():
    store, restored = mw.experience_buffer({}), mw.experience_buffer({})
    asyncio.run(buffer.ExperiencePipeline({}, buffer=store).process(replies(a=[1, 0])))
    mw.OffPolicyLearner({}, None, restored).load_state_dict(mw.OffPolicyLearner({}, None, store).state_dict())
    assert rewards(restored.sample(1)[0].data) == [1, 0]


def test_groups_that_share_an_id_stay_apart_in_a_batch():
    store, ctx = mw.experience_buffer({}), OnlineRLContext()
    for _ in range(2):
        store.push(replies(a=[1, 0]))
    mw.offpolicy_data_fetcher({}, store)(ctx)
    assert ctx.train_data.group.tolist() == [0, 0, 1, 1]


def test_table_with_the_groups_of_an_earlier_run_is_refused(train, capsys):
    settings = ["buffer.storage_type=sql", "buffer.path=sqlite:///a.db", "buffer.replay.enable=true", "train.steps=2"]
    train(*settings)
    train(*settings, out="again", code=2)
    assert "groups of an earlier run" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_a_table_of_tokens_refuses_the_pipeline(name, tmp_path):
    data = {"path": f"sqlite:///{tmp_path}/rows.db", "pipeline": {"top_k": 1}}
    with pytest.raises(InputError, match=r"data\.pipeline needs text"):
        mw.offline_dataset({"algorithm": {"name": name}, "data": data})
