"""A transformers causal LM, and the fast paths through it that the engines and the learner share. All private.

`source` loads a model, and `probe.prepare` wraps it in a `LanguageModel` with the fast paths that serve it exactly.
Rows become a `prefix_tree` and go through transformers' own layers, whose `attention` we replace by `tree_attention`.
The `head` turns the hidden states into log-probs. `cpu/` and `gpu/` hold the tuned versions of these parts.
"""

__all__: list[str] = []
