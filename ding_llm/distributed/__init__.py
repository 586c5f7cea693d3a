"""Collectors and the evaluator as Ray actors beside the learner, and the processes of `Parallel.runner`.

For one async step, read `collect_ahead.py`, then `collectors.py`, `pool.py` and `worker.py`.
"""

__all__: list[str] = []
