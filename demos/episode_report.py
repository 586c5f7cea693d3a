"""The report that the demos of episodes and reward models end with."""

from ding_llm.runs import Run


def report(cfg, ctx, shown: int = 3) -> None:
    """Print the held-out return before and after, and what the model now says."""
    evals = Run(cfg.out).evals
    group_size = cfg.eval.samples_per_prompt or 1
    key = f"mean@{group_size}"
    print("\nHeld-out return   sampled   95% interval     greedy")
    for label, scores in (("before", evals[0]), ("after", evals[-1])):
        interval = f"{scores[key + '_low']:.3f} to {scores[key + '_high']:.3f}"
        print(f"  {label:<16}{scores[key]:<10.3f}{interval:<17}{scores['greedy_reward']:.3f}")
    episodes = [row for row in ctx.eval_output["sampled"] if row.scored and not row.continued]
    for episode in episodes[::group_size][:shown]:
        print_episode(episode)


def print_episode(episode) -> None:
    print(f"\nReturn {episode.reward:.2f}")
    if not episode.messages:
        print(f"  {episode.prompt + episode.completion!r}")
        return
    for message in episode.messages:
        calls = [call["function"] for call in message.get("tool_calls", [])]
        print(f"  {message['role']:<11}{calls or message['content']!r}")
