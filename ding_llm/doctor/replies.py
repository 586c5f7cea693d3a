"""Findings about what the model said, and how that was scored."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean, pstdev

from ding_llm._core.failures import NoScoreError
from ding_llm.data import Experience
from ding_llm.rollout.metrics import longest_reply

from .record import Trial
from .report import Finding, Status
from .tracebacks import explain

_NEARLY_ALL = 0.9
_MANY = 0.25
_TOO_MANY_FAILURES = 0.1
_ENOUGH_ENDED = 10
_CONSTANT = (
    "Read the replies above: if some deserve another score, correct `reward` or data.answer_key. If all are "
    "wrong or all right, choose easier or harder problems in data.path, or give partial credit."
)


def truncation(trial: Trial) -> Iterator[Finding]:
    """How many replies, or rows of an offline dataset, are cut, and by which limit."""
    if trial.is_offline:
        yield _cut_rows(trial)
        return
    episodes = [row for row in trial.episodes if not row.failed]
    if not episodes:
        return
    unsure = trial.cut_by_trial
    cut = [row for row in episodes if _is_cut(row) and row not in unsure]
    lengths = list(map(longest_reply, episodes))
    text = (
        f"{_share(len(cut), len(episodes), trial.noun)} were truncated. "
        f"Tokens in a reply: mean {fmean(lengths):.0f}, most {max(lengths)}."
    )
    if len(cut) >= _MANY * len(episodes):
        reason = Counter(_limit_of(trial, row) for row in cut).most_common(1)[0][0]
        # An environment's own time limit may be how its episodes are meant to end.
        fatal = len(cut) >= _NEARLY_ALL * len(episodes) and reason not in ("truncated", "stored")
        if trial.cfg.rollout.on_truncation == "zero" and any((row.raw_reward or 0) > 0 for row in episodes):
            fatal = False  # A reply that ended has beaten the others, so the model learns to end.
        yield Finding("Truncation", "fail" if fatal else "warn", text, _truncation_advice(trial, reason))
    elif len(unsure) >= _MANY * len(episodes):
        text = f"{_share(len(unsure), len(episodes), trial.noun)} ran past the trial's {trial.reply_limit} tokens."
        advice = (
            "They may yet end within rollout.max_new_tokens. Read the replies for rambling, or try a step of the run."
        )
        yield Finding("Truncation", "warn", text, advice)
    else:
        yield Finding("Truncation", "ok", text)


def _is_cut(episode: Experience) -> bool:
    return episode.truncated or any(turn["finish_reason"] == "length" for turn in episode.turns)


def _limit_of(trial: Trial, episode: Experience) -> str:
    """Which limit cut the episode, as a key of the advice below."""
    if not trial.samples:
        return "stored"
    if episode.truncated and episode.finish_reason != "length":
        return episode.finish_reason
    return "length" if longest_reply(episode) >= trial.reply_limit else "context"


def _truncation_advice(trial: Trial, reason: str) -> str:
    rollout = trial.cfg.rollout
    if reason == "length" and not trial.policy.models.source.stop_ids:
        return "The model names no end token, so no reply can end. Set eos_token in the tokenizer at model.path."
    if rollout.max_episode_tokens:
        context = f"Raise rollout.max_episode_tokens (now {rollout.max_episode_tokens})."
    else:
        context = "They filled the context. Shorten the prompts with data.max_prompt_tokens"
        context += ", or raise vllm.max_context_tokens or vllm.kv_cache_gb." if trial.engine == "vllm" else "."
    return {
        "length": f"Raise rollout.max_new_tokens (now {rollout.max_new_tokens}), or ask for short replies in "
        "data.system_prompt. If they ramble on, set rollout.stop, or choose an instruct model in model.path. "
        "If they reason for too long, set rollout.thinking_tokens.",
        "context": context,
        "max_turns": f"Raise rollout.max_turns (now {rollout.max_turns}), or let the environment end its episodes.",
        "timeout": f"Raise rollout.episode_timeout_s (now {rollout.episode_timeout_s}).",
        "truncated": "The environment cut them itself. If that is not meant, raise its limit through env_args.",
        "stored": "They were cut when they were sampled. Name other ones in data.rollouts_path.",
    }[reason]


def _cut_rows(trial: Trial) -> Finding:
    cut, dropped = trial.dataset.truncated, trial.dataset.dropped
    total = len(trial.dataset) + dropped
    text = f"{_share(cut, total, 'rows')} of the data are cut, and {dropped} are dropped."
    if cut < _MANY * total:
        return Finding("Truncation", "ok", text)
    fix = f"Raise data.max_tokens (now {trial.cfg.data.max_tokens})." if trial.cfg.data.max_tokens else "Shorten them."
    status: Status = "fail" if cut >= _NEARLY_ALL * total and trial.cfg.algorithm.name != "cpt" else "warn"
    return Finding("Truncation", status, text, f"A cut row does not teach the model to stop. {fix}")


def failures(trial: Trial) -> Iterator[Finding]:
    """The errors of each reward and workflow, with where they were raised."""
    for who, what, errors, attempts in trial.failures:
        if not errors or isinstance(errors[-1], NoScoreError):  # The finding on the reward names that.
            continue
        text = f"{who} failed on {_share(len(errors), attempts, what)}, which stay unscored."
        if isinstance(errors[-1], TimeoutError):
            key = "reward_timeout_s" if what == "replies" else "rollout.step_timeout_s"
            advice = f"Make it quicker, or raise {key}."
        else:
            key = "`reward`" if what == "replies" else "`env`, `tools`, `agent` or `workflow`"
            advice = f"Correct the code named by {key}. It must cope with any text that a model may write."
        status: Status = "fail" if len(errors) >= _TOO_MANY_FAILURES * attempts else "warn"
        yield Finding("Failures", status, text, advice, explain(errors))
    if trial.failures and not any(record.errors for record in trial.failures):
        yield Finding("Failures", "ok", "No reward or episode failed.")


def reward(trial: Trial) -> Iterator[Finding]:
    """Whether the rewards tell better replies from worse ones."""
    episodes = trial.episodes
    if not trial.needs_rewards or not episodes:
        return
    rewards = [row.raw_reward or 0.0 for row in episodes if row.scored]
    blocker = _earlier_fault(trial)
    if not rewards:
        if blocker:
            yield Finding("Reward", "skip", f"No reply has a score, which follows from {blocker}.")
        else:
            text = f"None of the {len(episodes)} {trial.noun} has a score."
            yield Finding("Reward", "fail", text, "Let `reward` return a finite number: None and NaN mean unscored.")
        return

    varied = trial.varied_groups
    if len(trial.rewards) == 1:
        text = f"The reward is constant: all {len(rewards)} scored {trial.noun} got {rewards[0]:g}."
    else:
        text = (
            f"Mean {fmean(rewards):.3g}, standard deviation {pstdev(rewards):.3g}, from {min(rewards):.3g} to "
            f"{max(rewards):.3g}. Rewards differ within {varied} of {len(trial.groups)} groups."
        )
    if trial.can_learn:
        yield _reward_with_signal(trial, text, unscored=len(episodes) - len(rewards) - _count_failed(episodes))
    elif blocker and not varied:
        yield Finding("Reward", "skip", f"{text} That may follow from {blocker}, so correct that first.")
    else:
        yield Finding("Reward", "fail", f"{text} There is nothing to learn from.", _why_no_signal(trial, varied))


def _earlier_fault(trial: Trial) -> str | None:
    """The other finding, if any, that leaves too few replies to judge the reward by."""
    episodes = trial.episodes
    cut = sum(row.truncated and row.finish_reason != "truncated" for row in episodes)
    if trial.samples and cut >= _NEARLY_ALL * len(episodes):
        return "the truncation"
    if _count_failed(episodes) >= len(episodes) / 2:
        return "the failures"
    return None


def _reward_with_signal(trial: Trial, text: str, unscored: int) -> Finding:
    episodes = trial.episodes
    if unscored >= _MANY * len(episodes):
        advice = "The unscored are not trained on. See rollout.on_truncation, and where `reward` returns None or NaN."
        return Finding("Reward", "warn", f"{text} {unscored} of {len(episodes)} have no score.", advice)
    ended = [row.raw_reward for row in episodes if row.scored and not row.truncated]
    zeroes_truncated = trial.samples and trial.cfg.rollout.on_truncation == "zero"
    if zeroes_truncated and len(ended) >= _ENOUGH_ENDED and len(set(ended)) == 1:
        text = (
            f"The reward is constant: all {len(ended)} {trial.noun} that ended got {ended[0]:g}. "
            "Only rollout.on_truncation=zero sets others apart, so the model would just learn to be brief."
        )
        return Finding("Reward", "warn", text, _CONSTANT)
    return Finding("Reward", "ok", text)


def _why_no_signal(trial: Trial, varied: int) -> str:
    cfg = trial.cfg
    if not trial.samples and not varied:
        return "Name rollouts with unequal rewards in data.rollouts_path, or score them again with `reward`."
    cut = sum(row.truncated for row in trial.episodes)
    hidden = cfg.rollout.on_truncation != "score" and cut >= _MANY * len(trial.episodes)
    if hidden and not varied and cfg.rollout.samples_per_prompt > 1:
        return (
            f"With rollout.on_truncation={cfg.rollout.on_truncation}, the reward never saw the {cut} truncated "
            f"{trial.noun}. Correct the truncation, or set rollout.on_truncation=score."
        )
    if len(trial.rewards) == 1:
        # The rule of three: so rare an event is missed in 5% of trials.
        return f"{_CONSTANT} A score given to under {min(3 / len(trial.episodes), 1):.0%} of them may have been missed."
    if varied:
        key = "buffer.operators" if cfg.buffer.operators else "algorithm.advantage_args"
        return f"Rewards differ, but every reply is dropped or gets no advantage. Check {key}."
    if cfg.rollout.samples_per_prompt == 1:
        return f"{cfg.algorithm.name} compares the replies to one prompt. Raise rollout.samples_per_prompt (now 1)."
    if all(len({row.completion for row in group}) == 1 for group in trial.groups):
        advice = f"Raise rollout.temperature (now {cfg.rollout.temperature:g})"
        for key in cfg.rollout.model_dump(include={"top_p", "top_k", "min_p"}, exclude_defaults=True):
            advice += f", or loosen rollout.{key}"
        return f"All replies to a prompt are the same. {advice}."
    return (
        "The reward depends only on the prompt. Check that `reward` reads the reply, or choose problems in data.path "
        "that the model solves only sometimes."
    )


def _count_failed(episodes: list[Experience]) -> int:
    return sum(row.failed or "reward_error" in row.info for row in episodes)


def _share(count: int, total: int, what: str) -> str:
    return f"{count} of {total} {what} ({count / total:.0%})"
