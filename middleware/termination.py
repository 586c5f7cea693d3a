"""Middleware that ends a run at a limit."""

from ding_llm._core.log import logger
from ding_llm.framework import Context, Middleware, task


class termination_checker(Middleware):
    """Sets `task.finish` once a counter is strictly above its limit."""

    writes = ()

    def __init__(self, max_env_step: int | None = None, max_train_iter: int | None = None) -> None:
        self._limits = {"env_step": max_env_step, "train_iter": max_train_iter}

    def __call__(self, ctx: Context) -> None:
        for name, limit in self._limits.items():
            if limit is not None and hasattr(ctx, name) and getattr(ctx, name) > limit:
                logger.info("Exceeded maximum number of %s(%d), program is terminated", name, getattr(ctx, name))
                task.finish = True
                return


class ddp_termination_checker(termination_checker):
    """Among the processes of `Parallel.runner`, only node `rank` looks at the limits, and tells the others.

    The ranks of `distributed.learners` share one loop, so there it is the same as `termination_checker`.
    """

    def __init__(self, max_env_step: int | None = None, max_train_iter: int | None = None, rank: int = 0) -> None:
        super().__init__(max_env_step, max_train_iter)
        self._rank = rank

    def __call__(self, ctx: Context) -> None:
        if task.router.node_id in (None, self._rank):
            super().__call__(ctx)
            if task.finish:
                task.emit("finish", True, only_remote=True)
