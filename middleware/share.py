from ding_llm.rollout.metrics import episode_ends, rollout_metrics  # noqa: F401
