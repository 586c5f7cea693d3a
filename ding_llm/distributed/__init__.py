"""Collectors and the evaluator as Ray actors beside the learner. Reached through the `distributed` config keys."""

__all__: list[str] = []
