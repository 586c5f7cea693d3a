"""Findings about what the model said, and how that was scored."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from statistics import fmean, pstdev

from ding_llm._core.failures import NoScoreError
from ding_llm.data import Experience
from ding_llm.data.episodes import last_rows

from .record import Trial, longest_reply
from .report import Example, Finding, Status
from .traces import explain

_NEARLY_ALL, _MANY, _TOO_MANY_FAILURES = 0.9, 0.25, 0.1
_SHOWN_REPLIES, _ENOUGH_ENDED = 4, 10
_CONSTANT = (
    "Read the replies above: if some deserve another score, correct `reward` or data.answer_key. If all are "
    "wrong or all right, choose easier or harder problems in data.path, or give partial credit."
)


def truncation(trial: Trial) -> Iterator[Finding]:
    if trial.is_offline:
        yield _cut_rows(trial)
    if trial.is_offline or not (episodes := [each for each in trial.episodes if not each.failed]):
        return
    unsure = trial.was_cut_short
    cut = [each for each in episodes if _is_cut(each) and each not in unsure]
    lengths = list(map(longest_reply, episodes))
    text = (
        f"{_share(len(cut), len(episodes), trial.noun)} were truncated. "
        f"Tokens in a reply: mean {fmean(lengths):.0f}, most {max(lengths)}."
    )
    if len(cut) >= _MANY * len(episodes):
        reason = Counter(_limit_of(trial, each) for each in cut).most_common(1)[0][0]
        # An environment's own time limit may be how its episodes are meant to end.
        fatal = len(cut) >= _NEARLY_ALL * len(episodes) and reason not in ("truncated", "stored")
        if trial.cfg.rollout.on_truncation == "zero" and any((each.raw_reward or 0) > 0 for each in episodes):
            fatal = False  # A reply that ended has beaten the others, so the model learns to end.
        yield Finding("Truncation", "fail" if fatal else "warn", text, _longer(trial, reason))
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
    if not trial.samples:
        return "stored"
    if episode.truncated and episode.finish_reason != "length":
        return episode.finish_reason
    return "length" if longest_reply(episode) >= trial.reply_limit else "context"


def _longer(trial: Trial, reason: str) -> str:
    rollout = trial.cfg.rollout
    if reason == "length" and not trial.policy._models.source.stop_ids:
        return "The model names no end token, so no reply can end. Set eos_token in the tokenizer at model.path."
    context = f"Raise rollout.max_episode_tokens (now {rollout.max_episode_tokens})."
    return {
        "length": f"Raise rollout.max_new_tokens (now {rollout.max_new_tokens}), or ask for short replies in "
        "data.system_prompt. If they ramble on, choose an instruct model in model.path.",
        "context": context
        if rollout.max_episode_tokens
        else "They filled the context. Shorten the prompts with data.max_prompt_tokens"
        + (", or raise vllm.max_context_tokens or vllm.kv_cache_gb." if trial.engine == "vllm" else "."),
        "max_turns": f"Raise rollout.max_turns (now {rollout.max_turns}), or let the environment end its episodes.",
        "timeout": f"Raise rollout.episode_timeout_s (now {rollout.episode_timeout_s}).",
        "truncated": "The environment cut them itself. If that is not meant, raise its limit through env_args.",
        "stored": "They were cut when they were sampled. Name other ones in data.rollouts_path.",
    }[reason]


def _cut_rows(trial: Trial) -> Finding:
    cut, dropped = (getattr(trial.dataset, name, 0) for name in ("truncated", "dropped"))
    total = len(trial.dataset) + dropped
    text = f"{_share(cut, total, 'rows')} of the data are cut, and {dropped} are dropped."
    if cut < _MANY * total:
        return Finding("Truncation", "ok", text)
    fix = f"Raise data.max_tokens (now {trial.cfg.data.max_tokens})." if trial.cfg.data.max_tokens else "Shorten them."
    status: Status = "fail" if cut >= _NEARLY_ALL * total and trial.cfg.algorithm.name != "cpt" else "warn"
    return Finding("Truncation", status, text, f"A cut row does not teach the model to stop. {fix}")


def failures(trial: Trial) -> Iterator[Finding]:
    for who, what, errors, attempts in trial.failures:
        if not errors or isinstance(errors[-1], NoScoreError):  # The finding on the reward names that.
            continue
        text = f"{who} failed on {_share(len(errors), attempts, what)}, which stay unscored."
        if isinstance(errors[-1], TimeoutError):
            key = "reward_timeout_s" if what == "replies" else "rollout.step_timeout_s"
            advice = f"Make it quicker, or raise {key}."
        else:
            key = "`reward`" if what == "replies" else "`env`, `tools` or `workflow`"
            advice = f"Correct the code named by {key}. It must cope with any text that a model may write."
        status: Status = "fail" if len(errors) >= _TOO_MANY_FAILURES * attempts else "warn"
        yield Finding("Failures", status, text, advice, explain(errors))
    if trial.failures and not any(each.errors for each in trial.failures):
        yield Finding("Failures", "ok", "No reward or episode failed.")


def reward(trial: Trial) -> Iterator[Finding]:
    if not trial.needs_rewards or not (episodes := trial.episodes):
        return
    rewards = [each.raw_reward or 0.0 for each in episodes if each.scored]
    mostly_cut = sum(each.truncated and each.finish_reason != "truncated" for each in episodes) >= _NEARLY_ALL * len(
        episodes
    )
    blocked = trial.samples and mostly_cut and "the truncation"
    blocked = blocked or (_failed(episodes) >= len(episodes) / 2 and "the failures")
    if not rewards:
        if blocked:
            yield Finding("Reward", "skip", f"No reply has a score, which follows from {blocked}.")
        else:
            text = f"None of the {len(episodes)} {trial.noun} has a score."
            yield Finding("Reward", "fail", text, "Let `reward` return a finite number: None and NaN mean unscored.")
        return
    groups = [{each.raw_reward for each in last_rows(group) if each.scored} for group in trial.groups]
    varied = sum(len(each) > 1 for each in groups)
    text = (
        f"Mean {fmean(rewards):.3g}, standard deviation {pstdev(rewards):.3g}, from {min(rewards):.3g} to "
        f"{max(rewards):.3g}. Rewards differ within {varied} of {len(groups)} groups."
    )
    if len(trial.rewards) == 1:
        text = f"The reward is constant: all {len(rewards)} scored {trial.noun} got {rewards[0]:g}."
    if len(trial.rewards) > 1 and trial.has_signal:
        unscored = len(episodes) - len(rewards) - _failed(episodes)
        if unscored >= _MANY * len(episodes):
            advice = (
                "The unscored are not trained on. See rollout.on_truncation, and where `reward` returns None or NaN."
            )
            yield Finding("Reward", "warn", f"{text} {unscored} of {len(episodes)} have no score.", advice)
        elif _only_truncation_counts(trial):
            ended = [each for each in episodes if each.scored and not each.truncated]
            text = (
                f"The reward is constant: all {len(ended)} {trial.noun} that ended got {ended[0].raw_reward:g}. "
                "Only rollout.on_truncation=zero sets others apart, so the model would just learn to be brief."
            )
            yield Finding("Reward", "warn", text, _CONSTANT)
        else:
            yield Finding("Reward", "ok", text)
    elif blocked and not varied:
        yield Finding("Reward", "skip", f"{text} That may follow from {blocked}, so correct that first.")
    else:
        yield Finding("Reward", "fail", f"{text} There is nothing to learn from.", _why_no_signal(trial, varied))


def _only_truncation_counts(trial: Trial) -> bool:
    ended = [each.raw_reward for each in trial.episodes if each.scored and not each.truncated]
    zeroes = trial.samples and trial.cfg.rollout.on_truncation == "zero"
    return zeroes and len(ended) >= _ENOUGH_ENDED and len(set(ended)) == 1


def _why_no_signal(trial: Trial, varied: int) -> str:
    cfg = trial.cfg
    if not trial.samples and not varied:
        return "Name rollouts with unequal rewards in data.rollouts_path, or score them again with `reward`."
    cut = sum(each.truncated for each in trial.episodes)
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
    if all(len({each.completion for each in group}) == 1 for group in trial.groups):
        return f"All replies to a prompt are the same. Raise rollout.temperature (now {cfg.rollout.temperature:g})."
    return (
        "The reward depends only on the prompt. Check that `reward` reads the reply, or choose problems in data.path "
        "that the model solves only sometimes."
    )


def _failed(episodes: list[Experience]) -> int:
    return sum(each.failed or "reward_error" in each.info for each in episodes)


def _share(count: int, total: int, what: str) -> str:
    return f"{count} of {total} {what} ({count / total:.0%})"


def examples(trial: Trial) -> tuple[list[Example], list[Example]]:
    """One whole row, or both of a pair; and some replies, of the group whose rewards differ most."""
    groups = [
        rows for group in trial.groups or trial.dataset[:1] if (rows := [each for each in group if len(each.tokens)])
    ]
    if not groups:
        return [], []
    group = max(groups, key=lambda rows: len({each.reward for each in rows}))
    if trial.is_offline:
        labels = ("chosen", "rejected") if trial.cfg.algorithm.name == "dpo" else ("",)
        return [_whole(trial, row, label) for row, label in zip(group, labels, strict=False)], []
    ranked = sorted(last_rows(group), key=lambda each: -(each.reward or 0))
    shown = ranked if len(ranked) <= _SHOWN_REPLIES else ranked[: _SHOWN_REPLIES // 2] + ranked[-_SHOWN_REPLIES // 2 :]
    return [_whole(trial, (shown or group)[0], "")], [
        Example(_outcome(each), [(each.completion, False)]) for each in shown
    ]


def _whole(trial: Trial, row: Experience, label: str) -> Example:
    runs = groupby(zip(row.tokens.tolist(), row.action_mask.tolist(), strict=True), lambda each: each[1])
    pieces = [(trial.policy.tokenizer.decode([token for token, _ in run]), trained) for trained, run in runs]
    counts = f"{row.action_mask.sum()} of {len(row.tokens)} tokens"
    return Example(f"{label}, {counts}" if label else counts, pieces)


def _outcome(episode: Experience) -> str:
    score = f"{episode.reward:.3g}" if episode.scored else "unscored"
    return score if episode.finish_reason == "stop" else f"{score}, {'error' if episode.failed else 'cut'}"
