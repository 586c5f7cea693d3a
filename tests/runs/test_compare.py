"""`compare` on run folders: grouping, verdicts, what it leaves out or refuses, and how it shows itself."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny

from ding_llm import middleware as mw
from ding_llm import recipes
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.errors import InputError
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.runs import Run, compare
from ding_llm.runs.intervals import summarise
from ding_llm.runs.problem_scores import FILE, SetScores, problem_entry, score_line, set_entry

FIXTURES = Path(__file__).parents[1] / "fixtures"


def replies(share, seed=0, problems=60):
    """Two rewards for each problem. The first problems are the easiest, and one seed has the same luck everywhere."""
    luck = np.random.default_rng(seed).normal(0, 0.1, (problems, 2))
    return ((np.arange(problems)[:, None] + 0.5) / problems + luck < share).astype(float).tolist()


def append(path, line):
    with path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def write_run(folder, evaluations, *settings, steps=None, first=0, stored=True, prompt="What is {}?"):
    """A run with the rewards of each evaluation by its step. They are a list of problems, or such lists by set."""
    folder, steps = Path(folder), max(evaluations) if steps is None else steps
    folder.mkdir(parents=True)
    base = ["model.path=org/model", "eval.path=test.jsonl", "train.steps=4", f"out={folder}"]
    cfg = load_config(None, [*base, *settings])
    # Without the defaults, it is read ten times as fast. Only the configs of release 0.1.0 lack `log`.
    (folder / "config.yaml").write_text(json.dumps(cfg.model_dump(mode="json", exclude_defaults=True) | {"log": {}}))
    for step in range(1, steps + 1):
        times = {"step_time": 12, "eval_time": 10} if step - 1 in evaluations else {"step_time": 2}
        append(folder / "metrics.jsonl", {"step": step, "train_iter": step, "loss": cfg.seed, **times})
    for step, sets in evaluations.items():
        line, entries, means = {"train_iter": step}, [], []
        for name, rewards in (sets if isinstance(sets, dict) else {"": sets}).items():
            numbers = range(first, first + len(rewards))
            problems = [problem_entry(f"{name}{number}", prompt.format(number), number) for number in numbers]
            texts = ["right" if own[0] else "wrong" for own in rewards]
            entries.append(set_entry(name, SetScores(problems, rewards, texts, ["numeric_reward"])))
            estimate = summarise([[reward or 0 for reward in own] for own in rewards], 2, 1)["mean@2"]
            figures = dict(zip(("mean@2", "mean@2_low", "mean@2_high"), estimate, strict=True))
            figures |= {"reward": estimate.value, "problems": len(rewards)}
            line |= {f"{name}/{key}".lstrip("/"): value for key, value in figures.items()}
            means.append(estimate.value)
        per_problem = {"seed": cfg.seed, "fingerprint": str(first), "sets": entries}
        if stored:
            append(folder / FILE, score_line(folder / FILE, step, per_problem))
        append(folder / "evals.jsonl", line | {"reward": fmean(means)})


def write_seeds(name, share, *settings, seeds=(0, 1, 2), **options):
    for seed in seeds:
        evaluations = {0: replies(0.1), 2: replies(share / 2, seed), 4: replies(share, seed)}
        write_run(f"runs/{name}-{seed}", evaluations, f"seed={seed}", *settings, **options)


def verdicts(comparison):
    return {f"{found.setting.name}-{found.other.name}": found.verdict for found in comparison.differences}


def notes(comparison):
    return " ".join(comparison.notes)


@pytest.fixture
def sweep():
    write_seeds("a", 0.55)
    write_seeds("b", 0.57, "algorithm.name=gspo", "model.device=cuda:1", "checkpoint.every=2", "eval.seed=5")
    for seed in range(3):
        write_run(f"runs/c-{seed}", dict.fromkeys((0, 2, 4), replies(0.1)), f"seed={seed}", "train.lr=0")


def test_a_sweep_is_grouped_scored_and_judged(sweep):
    found = compare("runs")
    grpo, gspo, idle = found.settings
    assert [setting.label for setting in (gspo, idle)] == [
        "algorithm.name=gspo train.lr=5e-06",
        "algorithm.name=grpo train.lr=0.0",
    ]
    assert grpo.score.value == pytest.approx(np.mean([replies(0.55, seed) for seed in range(3)]))
    assert (found.problems, grpo.seeds, [run.name for run in grpo.runs]) == (60, [0, 1, 2], ["a-0", "a-1", "a-2"])
    assert verdicts(found) == {"B-A": "undecided", "C-A": "worse", "C-B": "worse"}
    assert "would decide it" in found.differences[0].text and found.differences[0].needs
    # Seeds that agree exactly leave the doubt about other problems.
    assert idle.score.high - idle.score.low > 0.1 and "C: all seeds have the same rewards" in notes(found)
    assert [(point.step, point.seconds) for point in grpo.curve] == [(0, 0), (2, 4), (4, 8)]
    assert grpo.curve[-1].score == grpo.score and grpo.curve[0].score == idle.score


def test_flipped_problems_are_those_that_changed_by_more_than_half(sweep):
    flips = compare("runs").differences[1].flips
    change = np.mean([replies(0.55, seed) for seed in range(3)], axis=(0, 2)) - np.mean(replies(0.1), axis=1)
    assert {int(flip.answer) for flip in flips} == set(np.flatnonzero(abs(change) > 0.51)) != set()
    assert flips[0][1:] == (f"What is {flips[0].answer}?", flips[0].answer, 0, 1, "wrong", "right")


def test_a_baseline_leaves_fewer_comparisons_and_narrower_intervals(sweep):
    all_pairs, against_idle = compare("runs"), compare("runs", baseline="runs/c-1")
    assert verdicts(against_idle) == verdicts(compare("runs", baseline="C")) == {"A-C": "better", "B-C": "better"}
    assert -all_pairs.differences[1].estimate.high < against_idle.differences[0].estimate.low
    with pytest.raises(InputError, match="baseline must be one setting"):
        compare("runs", baseline="runs")


def test_of_many_settings_the_verdicts_on_the_best_are_shown():
    for number, share in enumerate([0.1, 0.3, 0.9, 0.5, 0.7]):
        write_run(f"runs/{number}", {4: replies(share)}, f"train.lr={number}")
    found = compare("runs")
    assert len(found.differences) == 10 and "allow for 10 comparisons" in str(found)
    assert [str(found).count(words) for words in ("undecided", "against C", "C against")] == [4, 2, 2]
    assert found.text(all_pairs=True).count("undecided") == 10 and "the other pairs" in found._repr_html_()


def test_one_seed_gives_no_verdict_on_the_settings():
    write_seeds("a", 0.1, seeds=[0, 1, 2])
    write_seeds("b", 0.9, "train.lr=1", seeds=[0])
    (found,) = compare("runs").differences
    assert found.verdict == "undecided" and found.estimate.low > 0
    assert "In these runs, B did better" in found.text and "2 more seeds of B." in found.text


def test_a_repeated_run_is_no_further_seed():
    write_seeds("a", 0.5, seeds=[0, 1])
    shutil.copytree("runs/a-0", "runs/copy")
    Path("link").symlink_to("runs/a-1")
    found = compare("runs", ["runs/a-0", Run("runs/a-1")], "link")
    assert [setting.seeds for setting in found.settings] == [[0, 1]]
    assert found.notes == ["Left out runs/copy, as runs/a-0 scores the same model."]


def test_runs_of_one_config_and_seed_with_other_results_are_kept_apart():
    write_seeds("old/run", 0.2)
    write_seeds("new/run", 0.8)
    found = compare("runs/old", "runs/new")
    assert [setting.label for setting in found.settings] == ["folder=runs/old", "folder=runs/new"]
    assert verdicts(found) == {"B-A": "better"} and "their code or data may differ" in notes(found)


def test_the_last_evaluation_counts_and_unfinished_runs_do_not():
    write_seeds("a", 0.5)
    for seed in range(3):
        evaluations = {0: replies(0.1), 2: replies(0.9, seed)} | ({4: replies(0.1, seed)} if seed else {})
        write_run(f"runs/b-{seed}", evaluations, f"seed={seed}", "train.lr=1", steps=4 if seed else 3)
    Path("runs/sweep.json").write_text(json.dumps({"runs": dict.fromkeys(["b-0", "a-0", "never"])}))
    found = compare("runs")
    peaked = found.settings[0]
    assert peaked.score.value < 0.2 and peaked.seeds == [1, 2] and [run.name for run in peaked.left_out] == ["b-0"]
    assert "runs/b-0 (at step 3)" in notes(found) and "did not begin: runs/never" in notes(found)
    assert "leaves out 1 run of A" in found.differences[0].text
    at_peak = compare("runs", step=2)
    assert verdicts(at_peak) == {"B-A": "worse"} and at_peak.settings[0].seeds == [0, 1, 2]


@pytest.mark.parametrize("state", ["stopped", "failed", "running"])
def test_a_run_that_was_extended_has_not_finished_until_its_status_says_so(state):
    write_seeds("a", 0.5, "train.steps=9")
    for seed, own_state in enumerate(["finished", "finished", state]):
        Path(f"runs/a-{seed}/checkpoints/final").mkdir(parents=True)
        append(Path(f"runs/a-{seed}/status.json"), {"state": own_state, "steps": 9, "host": "another"})
    found = compare("runs")
    assert found.settings[0].seeds == [0, 1] and "did not finish: runs/a-2" in notes(found)


def test_keys_of_speed_make_a_setting_only_where_one_seed_has_several_values():
    write_seeds("a", 0.5, seeds=[0, 1])
    write_seeds("b", 0.5, "train.tokens_per_microbatch=99", seeds=[2])
    found = compare("runs")
    assert [setting.seeds for setting in found.settings] == [[0, 1, 2]]
    assert "one setting, though they differ in train.tokens_per_microbatch" in notes(found)
    write_seeds("b", 0.5, "train.tokens_per_microbatch=99", seeds=[0])
    assert [setting.seeds for setting in compare("runs").settings] == [[0, 1], [0, 2]]


def test_a_fork_is_no_seed_of_a_run_from_the_start_or_from_another_checkpoint():
    write_seeds("a", 0.5, "checkpoint.allow_changes=[train.lr]", seeds=range(4))
    for seed, digest in {1: "abc", 2: "abc", 3: "def"}.items():
        append(Path(f"runs/a-{seed}/forked_from.json"), {"folder": f"moved-{seed}", "digest": digest, "train_iter": 2})
    found = compare("runs")
    assert [setting.seeds for setting in found.settings] == [[0], [1, 2], [3]]
    assert found.settings[1].label == "forked_from=step 2 (sha256 abc)"
    assert "train.lr may have changed when a run resumed" in notes(found)


def test_runs_that_are_all_under_way_are_compared_at_their_last_common_step():
    write_seeds("a", 0.5, "train.steps=9", seeds=[0])
    write_run("runs/b", {0: replies(0.1), 2: replies(0.3)}, "train.steps=9", "seed=1")
    found = compare("runs")
    assert found.settings[0].steps == [2, 2] and "No run has finished" in notes(found)


def test_only_shared_problems_count_wherever_they_stand():
    write_run("runs/a", {4: [[0.0]] * 10 + [[1.0]] * 10})
    write_run("runs/b", {4: [[1.0]] * 10 + [[0.0]] * 20}, "train.lr=1", first=10)
    found = compare("runs")
    assert [setting.score.value for setting in found.settings] == [1, 1] and "Only the 10 that all have" in notes(found)
    assert found.differences[0].estimate.high > 0.2
    write_run("runs/c", {4: replies(0.5)}, first=100)
    with pytest.raises(InputError, match="runs/c was scored on other problems than runs/a"):
        compare("runs")


@pytest.mark.parametrize(
    ("settings", "verdict", "words"),
    [
        (["reward=length"], "incomparable", "they differ in reward"),
        (["env=CartPole-v1"], "incomparable", "env"),
        (["reward=numeric"], "better", ""),
        (["rollout.temperature=0.5"], "better", "temperature 0.5 against 1.0"),
        (["eval.samples_per_prompt=0"], "better", "temperature 0.0 against 1.0"),
        (["reward=length", "eval.path=null", "eval.sets=[{path: test.jsonl, reward: numeric}]"], "better", ""),
    ],
)
def test_another_reward_gives_no_verdict_and_other_sampling_is_named(settings, verdict, words):
    write_seeds("a", 0.2)
    write_seeds("b", 0.8, *settings)
    (found,) = compare("runs").differences
    assert found.verdict == verdict and words in found.text and ("differ" in found.text) == bool(words)


def test_unscored_replies_decide_nothing():
    for seed in range(3):
        write_run(f"runs/a-{seed}", {4: [[1.0, 1.0]] * 30 + [[0.0, 0.0]] * 30 + [[None, None]]}, f"seed={seed}")
        write_run(f"runs/b-{seed}", {4: [[1.0, None]] * 20 + [[None, None]] * 41}, f"seed={seed}", "train.lr=1")
    found = compare("runs")
    assert found.settings[1].score.value == pytest.approx(20 / 120) and found.settings[1].score.high == 1
    assert verdicts(found) == {"B-A": "undecided"} and "unscored replies could outweigh it" in str(found.differences[0])
    assert "B: 83.3% of the replies have no score" in notes(found) and "Left out 1 problem" in notes(found)


def test_sets_weigh_the_same_and_one_can_be_chosen():
    for name, shares in {"a": (0.2, 0.9), "b": (0.8, 0.2)}.items():
        for seed in range(3):
            sets = {"math": replies(shares[0], seed, 200), "code": replies(shares[1], seed, 40)}
            write_run(f"runs/{name}{seed}", {4: sets}, f"seed={seed}", f"train.lr={shares[0]}")
    found = compare("runs")
    assert found.settings[0].score.value == pytest.approx(0.55, abs=0.03)
    assert found.settings[0].set_scores == pytest.approx({"math": 0.2, "code": 0.9}, abs=0.04)
    assert [compare("runs", eval_set=name).differences[0].verdict for name in ("math", "code")] == ["better", "worse"]
    with pytest.raises(InputError, match="Did you mean 'math'"):
        compare("runs", eval_set="maths")


def test_rewards_of_any_size_are_compared_and_equal_ones_are_not_told_apart_by_rounding():
    rewards = np.random.default_rng(0).normal(-300, 50, (30, 1))
    for name, (gain, seeds) in {"a": (0, 3), "b": (0, 2), "c": (0.5, 3)}.items():
        for seed in range(seeds):
            write_run(
                f"runs/{name}{seed}", {4: (rewards + gain).tolist()}, f"seed={seed}", f"data.system_prompt={name}"
            )
    assert verdicts(compare("runs")) == {"B-A": "undecided", "C-A": "better", "C-B": "better"}


def test_runs_without_each_problems_rewards_get_wider_intervals():
    write_seeds("a", 0.1)
    write_seeds("b", 0.7, "train.lr=1")
    (paired,) = compare("runs").differences
    Path("runs/b-1", FILE).unlink()
    found = compare("runs")
    (unpaired,) = found.differences
    assert unpaired.verdict == "better" and not unpaired.flips and "B: each problem's rewards were not" in notes(found)
    assert unpaired.estimate.value == pytest.approx(paired.estimate.value)
    assert unpaired.estimate.low < paired.estimate.low
    write_seeds("c", 0.5, "eval.path=other.jsonl", seeds=[0], stored=False)
    with pytest.raises(InputError, match=r"they differ in eval\.path"):
        compare("runs")


@pytest.mark.slow
def test_runs_of_an_earlier_release_are_read_without_torch():
    folder = FIXTURES / "v2/upgrade/mixture"
    script = f"import sys, ding_llm.runs as r; print(r.compare({str(folder)!r}), 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "0.405" in output and "rewards were not stored" in output and output.endswith("False\n")


def test_seeds_that_were_forked_from_one_checkpoint_are_said_to_be():
    write_seeds("a", 0.5)
    assert not compare("runs").notes
    for seed in (1, 2):
        lines = [*Run("runs/a-0").metrics[:2], *Run(f"runs/a-{seed}").metrics[2:]]
        tiny.write_jsonl(f"runs/a-{seed}/metrics.jsonl", lines)
    assert "share their first 2 steps" in notes(compare("runs"))


def test_a_seed_from_a_variable_is_known_and_another_value_is_said_to_be_unknown():
    write_seeds("a", 0.5)
    for file in Path("runs").glob("*/config.yaml"):
        config = json.loads(file.read_text()) | {"seed": "${env:SEED}"}
        config["train"]["lr"] = "${env:LR}"
        file.write_text(json.dumps(config))
    found = compare("runs")
    assert found.settings[0].seeds == [0, 1, 2] and "train.lr came from a variable" in notes(found)


def test_paths_differ_by_what_they_name_and_not_by_their_spelling():
    Path("train.jsonl").write_text("{}")
    write_seeds("a", 0.5, "data.path=train.jsonl", seeds=[0])
    write_seeds("a", 0.5, f"data.path={Path('train.jsonl').absolute()}", seeds=[1])
    for seed, content in {2: "same", 3: "same", 4: "other"}.items():
        write_seeds("b", 0.5, f"data.path=runs/b-{seed}/own.jsonl", seeds=[seed])
        Path(f"runs/b-{seed}/own.jsonl").write_text(content)
        Path(f"runs/b-{seed}/.started_in").write_text(str(Path.cwd()))
    assert [setting.seeds for setting in compare("runs").settings] == [[0, 1], [2, 3], [4]]


def test_the_command_prints_and_plots_and_text_stays_text(capsys):
    prompt = "<script>\x1b[2J sk-0123456789abcdefghijABCDEFGHIJ0123 {}"
    write_seeds("a", 0.1, prompt=prompt)
    write_seeds("b", 0.8, r"data.system_prompt=<b>$\nothing$", prompt=prompt)
    assert main(["compare", "runs", "--plot", "plots/curves.svg", "--flips", "1"]) == 0
    found, output = compare("runs"), capsys.readouterr().out
    assert output.startswith(found.text(flips=1)) and "B is better than A" in output and output.count("<script>") == 1
    page = found._repr_html_()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>$" not in page and page.count("<polygon") == 4
    assert not any(text in shown for text in ("\x1b", "0123456789abcdef") for shown in (output, page))
    assert "seconds of training" in Path("plots/curves.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the folders"),
        (["nowhere"], "nowhere is no folder"),
        (["empty"], "empty holds no run"),
        (["runs", "--step", "3"], "1 run without an evaluation at step 3"),
        (["runs", "--set", "math"], "no eval.sets"),
        (["runs", "--plot", "curves"], "End its name in .png"),
    ],
)
def test_bad_input_is_named(words, message, capsys):
    Path("empty").mkdir()
    write_seeds("a", 0.5, seeds=[0])
    assert main(["compare", *words]) == 2 and message in capsys.readouterr().err


@pytest.fixture
def train(make_cfg):
    tiny.write_jsonl("rows.jsonl", tiny.rows(4))
    tiny.write_jsonl("test.jsonl", tiny.rows(10)[4:])
    base = ["data.path=rows.jsonl", "eval.path=test.jsonl", "train.steps=2", "train.lr=0.02", "eval.greedy=false"]
    return lambda *settings: recipes.train(make_cfg(*base, *settings))


def test_real_runs_store_each_problems_rewards_across_a_resume_and_can_be_scored_again(train):
    settings = "reward=tiny:share_of_a", "eval.every=1", "eval.samples_per_prompt=2", "checkpoint.every=1"
    output = train(*settings, "out=runs/a").eval_output
    whole = Path("runs/a", FILE).read_text()
    lines = tiny.read_jsonl(f"runs/a/{FILE}")
    assert np.ravel(lines[-1]["sets"][0]["rewards"]) == pytest.approx(output["episode_return"])
    assert ["problems" in line["sets"][0] for line in lines] == [True, False, False]
    assert [problem["prompt"] for problem in lines[0]["sets"][0]["problems"]] == [
        row["prompt"] for row in tiny.rows(10)[4:]
    ]
    for name in ("model", "checkpoints/final", "checkpoints/iteration_2"):
        shutil.rmtree(f"runs/a/{name}")
    train(*settings, "out=runs/a", "resume=true")
    assert Path("runs/a", FILE).read_text() == whole and Path("runs/a", f"{FILE}.abandoned").exists()

    train(*settings, "out=runs/b", "seed=1")
    (trained,) = compare("runs").settings
    assert trained.run_scores[0] == pytest.approx(output["reward"]) and not compare("runs").notes
    spent = fmean(sum(line["step_time"] - line["eval_time"] for line in run.metrics) for run in trained.runs)
    assert trained.curve[-1].seconds == pytest.approx(spent) and spent > 0

    for name in "ab":
        assert main(["eval", f"runs/{name}", f"out=again/{name}"]) == 0
    assert main(["eval", "runs/a/config.yaml", "out=again/base"]) == 0
    found = compare("again")
    again, base = found.settings
    assert (again.seeds, again.score, again.steps) == ([0, 1], trained.score, [2, 2])
    assert base.seeds == [] and base.score.value == pytest.approx(trained.curve[0].score.value)
    assert "One seed" not in str(found) and "stroke-dasharray" in found._repr_html_()
    assert [setting.seeds for setting in compare("runs", "again").settings] == [[0, 1], []]


@pytest.mark.slow
def test_offline_runs_are_compared_by_their_loss_over_seeds(train):
    for rate in (0, 0.02):
        for seed in range(2):
            train("algorithm.name=sft", "train.steps=1", f"train.lr={rate}", f"seed={seed}", f"out=runs/{rate}-{seed}")
    found = compare("runs")
    (difference,) = found.differences
    assert found.metric == "loss" and difference.estimate.high < 0 and difference.verdict == "better"
    assert "on these rows" in difference.text and "hold only for these rows" in notes(found)
    write_seeds("rl", 0.5, seeds=[0])
    with pytest.raises(InputError, match="is scored by its loss"):
        compare("runs")


def test_a_reward_that_only_a_script_names_is_told_apart(make_cfg):
    def nothing(completions):
        return [0.0] * len(completions)

    for seed, reward in enumerate([tiny.share_of_a, nothing]):
        cfg = mw.ding_init(make_cfg(f"out=runs/{seed}", f"seed={seed}", "eval.greedy=false"))
        with task.start(ctx=OnlineRLContext()):
            task.use(mw.interaction_evaluator(cfg, LLMPolicy(cfg), tiny.rows(2), reward=reward))
            task.use(mw.jsonl_logger())
            task.run(1)
    found = compare("runs")
    assert verdicts(found) == {"B-A": "incomparable"} and "nothing" in found.settings[1].label
