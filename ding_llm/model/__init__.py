"""A transformers causal LM, and the fast paths through it that the engine and the learner share. All private."""

__all__: list[str] = []
