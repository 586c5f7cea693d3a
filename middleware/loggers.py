"""Middleware that write to the run folder."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ding_llm._core.current_run import current_run
from ding_llm._core.log import logger, show_logs
from ding_llm._core.signals import uninterrupted
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.data import Experience
from ding_llm.data.chat.messages import images_in
from ding_llm.data.records import optional_fields
from ding_llm.errors import InputError
from ding_llm.framework import Context, Middleware, RLContext, Role, task
from ding_llm.notebook import RunWriter, Session, kernel_host
from ding_llm.policies.upgrade import with_former_values
from ding_llm.runs import problem_scores
from ding_llm.storage.run_folder import RunFolder, to_json

from .metrics import as_list, is_number, step_metrics, to_number

_LOGS = ("metrics.jsonl", "rollouts.jsonl", "evals.jsonl", "eval_rollouts.jsonl", problem_scores.FILE)
_EVENTS = "tensorboard/events.*"
_LARGE_LOG_BYTES = 10**9


def ding_init(cfg: ConfigLike) -> Config:
    """Begin a run: turn console logging on, and give the loggers made from now on `cfg.out`, which must be unused.

    In a notebook, calling it again for the same folder keeps the run, and a used folder gives way to a new one.
    """
    if task.host.is_interactive and not task.router.is_active:
        cfg = with_former_values(load_config(cfg))
        show_logs()
        session = kernel_host.session_for(cfg)
        current_run.config = session.cfg
        current_run.folder = session.folder
        return session.cfg
    current_run.config = current_run.folder = None
    cfg = with_former_values(load_config(cfg))
    show_logs()
    if not task.router.is_active:  # Among peers, only the one that logs may claim the folder.
        current_run.folder = RunFolder(cfg)
    current_run.config = cfg
    return cfg


def _run_folder(user: Middleware) -> RunFolder:
    if current_run.config is None:
        raise RuntimeError(f"{type(user).__name__} has no run folder. Call ding_init(cfg) before it.")
    folder: RunFolder = current_run.folder or RunFolder(current_run.config)
    current_run.folder = folder
    return folder


class _Logger(RunWriter):
    roles = (Role.LEARNER,)
    writes = ()

    def __init__(self, output: str) -> None:
        self._folder = _run_folder(self)
        self.is_rebuilt = kernel_host.has_written(self._folder.location, ["config.yaml"])
        if not self.is_rebuilt:
            self._folder.check_unused(output)

    def undo_parts(self) -> Sequence[Any]:
        return []  # All that a failed step has logged is an evaluation, which still holds.

    def join(self, session: Session, goes_on: bool) -> None:
        if self._folder is not session.folder:
            raise InputError("ding_init has begun another run since this chain was built. Build it again.")
        session.place(self._folder.location, ())


class jsonl_logger(_Logger):
    """Writes `metrics.jsonl`, `rollouts.jsonl` and `evals.jsonl`. It works in its backward half, so use it late.

    With `eval_replies`, it also writes what the model said in evaluations to `eval_rollouts.jsonl`.
    `steps` is the length of the run, for the projected size of `rollouts.jsonl`; by default, `max_step` of `task.run`.
    """

    def __init__(self, eval_replies: bool = False, *, steps: int | None = None) -> None:
        super().__init__("metrics.jsonl")
        self._eval_replies = eval_replies
        self._steps = steps
        self._has_told_size = False

    def __call__(self, ctx: RLContext) -> Iterator[None]:
        yield
        with uninterrupted():
            self._write_step(ctx)

    def _write_step(self, ctx: Context) -> None:
        step = ctx.total_step + 1
        if self.is_rebuilt and step <= self._folder.last_step:  # Only task.run carries a run on.
            raise InputError(f"The log has step {step} already. Use task.run, or call ding_init with another `out`.")
        self._folder.last_step = step
        if rollouts := getattr(ctx, "rollouts", None):
            self._write_rollouts(step, rollouts)
        # These keys are on every line, as null if the step had nothing to give.
        fixed = {"step": step, "reward": None, "loss": None, "grad_norm": None, "logprob_gap": None}
        counters = {"step": step, "train_iter": ctx.train_iter, "step_time": task.iteration_seconds}
        self._folder.append("metrics.jsonl", [fixed | step_metrics(ctx) | counters])

    def _write_rollouts(self, step: int, rollouts: Sequence[Experience]) -> None:
        if not (every := self._folder.cfg.log.rollouts_every):
            return
        if step % every == 0:
            self._folder.append("rollouts.jsonl", ({"step": step, **_rollout_record(row)} for row in rollouts))
        if not self._has_told_size:
            self._tell_size_if_large(rollouts, every)

    def _tell_size_if_large(self, rollouts: Sequence[Experience], every: int) -> None:
        """Warn if the file will grow large, going by the bytes for each token of a few replies."""
        sample = rollouts[:: math.ceil(len(rollouts) / 4)]
        sample_bytes = sum(len(json.dumps(to_json(_rollout_record(row)))) for row in sample)
        step_bytes = sample_bytes * sum(len(row.tokens) for row in rollouts) / sum(len(row.tokens) for row in sample)
        # Images of the data are kept once in the whole run, but an environment's may be new in each step.
        observed = {span.image for row in rollouts if row.turns for span in row.images}
        given = {
            image
            for row in rollouts
            if row.problem and isinstance(row.problem.prompt, list)
            for image in images_in(row.problem.prompt)
        }
        step_bytes += sum(len(image.data) for image in observed - given)
        steps = self._steps or task.max_step or self._folder.cfg.train.steps or 1000
        if (size := step_bytes * (steps // every)) >= _LARGE_LOG_BYTES:
            self._has_told_size = True
            logger.warning(
                "At this rate, rollouts.jsonl takes %.1f GB for %d steps. To write less, set log.rollouts_every=%d, "
                "or 0 for none; a resumed run may change it.",
                size / 1e9,
                steps,
                math.ceil(step_bytes * steps / _LARGE_LOG_BYTES),
            )

    def on_evaluation(self, ctx: Context) -> None:
        if self._folder.awaits_restore and not task.is_looping:  # A baseline, which the log has already.
            return
        scalars = {name: value for name, value in ctx.eval_output.items() if value is None or is_number(value)}
        with uninterrupted():
            if self._eval_replies:
                self._folder.append("eval_rollouts.jsonl", _eval_records(ctx))
            if per_problem := ctx.eval_output.get("per_problem"):
                line = problem_scores.score_line(self._folder.path(problem_scores.FILE), ctx.train_iter, per_problem)
                self._folder.append(problem_scores.FILE, [line])
            self._folder.append("evals.jsonl", [{"train_iter": ctx.train_iter, **scalars}])

    def state_dict(self) -> dict[str, Any]:
        return {name: self._folder.sizes(name) for name in _LOGS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _LOGS:
            if self._folder.rewind(name, state.get(name, {})) and name == "metrics.jsonl":
                logger.warning("The steps after the checkpoint are made again. Their lines are in %s.abandoned.", name)


def _eval_records(ctx: Context) -> Iterator[dict[str, Any]]:
    keys = [key for key in ctx.eval_output if key.rpartition("/")[2] in ("sampled", "greedy")]
    # With named sets, the keys without a name hold the same replies again.
    for key in [key for key in keys if key.rpartition("/")[0]] or keys:
        name, _, kind = key.rpartition("/")
        for reply in ctx.eval_output[key]:
            yield {"train_iter": ctx.train_iter, "set": name, "greedy": kind == "greedy", **_rollout_record(reply)}


def _rollout_record(experience: Experience) -> dict[str, Any]:
    return {
        "group": experience.group,
        "prompt": experience.prompt,
        "completion": experience.completion,
        "reward": experience.reward,
        "finish_reason": experience.finish_reason,
        "tokens": experience.tokens,
        "action_mask": experience.action_mask.astype(int),
        "logprobs": experience.logprobs,
        "temperature": experience.temperature,
        "episode": experience.episode,
        "turn": experience.step,
        "taskset": experience.problem and experience.problem.taskset,
        "info": experience.info,
    } | optional_fields(experience)


class _TensorBoardLogger(_Logger):
    def __init__(self, axes: Mapping[str, str], train_show_freq: int) -> None:
        """`axes` maps the suffix of a tag to the context's counter that it is plotted against."""
        super().__init__("tensorboard")
        self._axes = axes
        self._freq = train_show_freq
        self._last_shown = -1
        self._last_evaluation: tuple[int, float] | None = None
        self._writer: Any = None

    def __call__(self, ctx: RLContext) -> Iterator[None]:
        yield
        self.on_evaluation(ctx)
        updates = as_list(ctx.train_output)
        if not updates or ctx.train_iter - self._last_shown < self._freq:
            return
        self._last_shown = ctx.train_iter
        for key, value in (ctx.info_for_logging | dict(updates[-1])).items():
            name = str(key)
            if name.startswith("[histogram]"):
                for suffix, axis in self._axes.items():
                    self._open().add_histogram(name.removeprefix("[histogram]") + suffix, value, getattr(ctx, axis))
            elif is_number(value) and name not in ("priority", "td_error_priority"):
                self._scalar(ctx, f"basic/train_{name}", to_number(value))

    def on_evaluation(self, ctx: Context) -> None:
        if self._folder.awaits_restore and not task.is_looping:
            return
        # A user's own evaluator only sets eval_value; ours calls this hook as well.
        moment = (ctx.total_step, ctx.eval_value)
        if math.isfinite(ctx.eval_value) and moment != self._last_evaluation:
            self._last_evaluation = moment
            self._scalar(ctx, "basic/eval_episode_return_mean", ctx.eval_value)
            for name, value in ctx.eval_output.items():
                if "@" in str(name) and is_number(value):
                    self._scalar(ctx, f"eval/{name}", to_number(value))

    def on_finish(self, ctx: Context) -> None:
        self.close()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def state_dict(self) -> dict[str, Any]:
        return {"last_shown": self._last_shown, "sizes": self._folder.sizes(_EVENTS)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last_shown = state["last_shown"]
        if "sizes" in state:
            self.close()
            self._folder.rewind(_EVENTS, state["sizes"], keep_rest=False)

    def _scalar(self, ctx: Context, tag: str, value: float) -> None:
        for suffix, axis in self._axes.items():
            self._open().add_scalar(tag + suffix, value, getattr(ctx, axis))

    def _open(self) -> Any:
        if self._writer is None:
            from ding_llm.storage.event_file import EventFile  # Slow to import.

            self._writer = EventFile(self._folder.path("tensorboard"))
        return self._writer


class online_logger(_TensorBoardLogger):
    """Writes scalars and `[histogram]` outputs to TensorBoard against `env_step`, and optionally `train_iter`."""

    def __init__(self, record_train_iter: bool = False, train_show_freq: int = 100) -> None:
        both = {"-env_step": "env_step", "-train_iter": "train_iter"}
        super().__init__(both if record_train_iter else {"": "env_step"}, train_show_freq)


class offline_logger(_TensorBoardLogger):
    """As `online_logger`, against `train_iter`."""

    def __init__(self, train_show_freq: int = 100) -> None:
        super().__init__({"-train_iter": "train_iter"}, train_show_freq)
