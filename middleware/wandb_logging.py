"""Middleware that logs to Weights & Biases."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ding_llm._core.current_run import current_run
from ding_llm._core.failures import describe
from ding_llm._core.log import Reminder, logger, printable
from ding_llm.config import ConfigLike, load_config
from ding_llm.config.environment import dumped
from ding_llm.data import Experience, group_experiences
from ding_llm.data.chat.messages import text_of
from ding_llm.data.episodes import last_rows
from ding_llm.errors import InputError, first_line, import_extra
from ding_llm.framework import Context, RLContext, Role, task
from ding_llm.notebook import RunWriter, Session
from ding_llm.storage.run_folder import to_json

from .metrics import is_number, step_metrics, to_number

_GROUPS = 4
_REPLIES_PER_GROUP = 4
_COLUMNS = ("step", "group", "prompt", "completion", "reward", "finish_reason")
_SETTINGS = {
    # The command line, the console and a git remote may each hold a password.
    "x_disable_meta": True,
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "finish_timeout": 120.0,  # By default it waits for the network for ever.
    "quiet": True,
}
_WAYS_OUT = "set wandb.mode=offline, or set wandb.enable=false."


class wandb_logger(RunWriter):
    """Logs what `jsonl_logger` does, the config and a few replies, as the `wandb` keys say. Use it late.

    `cfg` is by default that of `ding_init`. Once the run has begun, a failure of W&B is only a warning.
    """

    roles = (Role.LEARNER,)
    writes = ("wandb_url",)

    def __init__(self, cfg: ConfigLike = None) -> None:
        if cfg is None:
            cfg = current_run.config
        if cfg is None:
            raise InputError("wandb_logger has no config. Pass it one, or call ding_init(cfg) before it.")
        self._cfg = load_config(cfg)
        self._folder = Path(self._cfg.out).expanduser().absolute()
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = import_extra("wandb", "wandb", "Logging to Weights & Biases")
        with _explaining_errors("log in to"):
            self._defaults = self._wandb.setup().settings
            self._mode = self._cfg.wandb.mode or self._defaults.mode
            # `init` would ask for a key, and wait for the answer.
            needs_login = self._mode not in ("offline", "dryrun", "disabled") and self._wandb.run is None
            if needs_login and not self._wandb.login(prompt=False):
                raise InputError(f"Weights & Biases has no login. Run `wandb login` or set WANDB_API_KEY, {_WAYS_OUT}")
        self._run: Any = None
        self._continues = self._cfg.resume
        self._run_failed = False
        self._failed_calls = 0
        self._defined: set[str] = set()
        self._reminder = Reminder()

    @contextmanager
    def around_run(self, ctx: Context) -> Iterator[None]:
        self._open()
        self._run_failed = True
        yield
        self._run_failed = False

    def __call__(self, ctx: RLContext) -> Iterator[None]:
        self._open()
        ctx.wandb_url = self._url
        yield
        step = ctx.total_step + 1
        every = self._cfg.wandb.replies_every
        counters = {"step": step, "train_iter": ctx.train_iter, "step_time": task.iteration_seconds}
        with self._tolerating_errors():
            self._log(_numbers(step_metrics(ctx)) | counters, "step")
        if every and (step == 1 or step % every == 0) and getattr(ctx, "rollouts", None):
            with self._tolerating_errors():
                table = self._wandb.Table(list(_COLUMNS), _some_replies(step, ctx.rollouts))
                self._run.log({"replies": table, "step": step})

    def on_evaluation(self, ctx: Context) -> None:
        if self._cfg.resume and not task.is_looping:  # A baseline, which the run has logged already.
            return
        self._open()
        with self._tolerating_errors():
            metrics = {f"eval/{name}": value for name, value in _numbers(ctx.eval_output).items()}
            self._log(metrics | {"train_iter": ctx.train_iter}, "train_iter")

    def close(self) -> None:
        run = self._run
        self._run = None
        if run is not None:
            with self._tolerating_errors():
                run.finish(exit_code=int(self._run_failed))
        if self._failed_calls:
            logger.warning("%d calls of Weights & Biases failed, so it lacks some of this run.", self._failed_calls)
            self._failed_calls = 0

    def join(self, session: Session, goes_on: bool) -> None:
        """In a notebook, a chain that is built again goes on in the same W&B run."""
        folder = session.place(self._folder, ())
        if folder != self._folder:
            self.close()
        self._folder = folder
        self._continues |= goes_on

    def _open(self) -> None:
        if self._run is not None:
            return
        settings = self._cfg.wandb
        # The id is not in the checkpoint, so that it outlasts a stretch of the run without W&B.
        note = self._folder / "wandb" / "run_id"
        with _explaining_errors("start a run on"):
            known = note.read_text().strip() if self._continues and note.exists() else ""
            note.parent.mkdir(parents=True, exist_ok=True)
            self._run = self._wandb.init(
                id=known or uuid.uuid4().hex[:12],
                resume="allow" if known and self._mode == "online" else None,
                project=settings.project or self._defaults.project or "ding_llm",
                entity=settings.entity,
                name=settings.name or self._defaults.run_name or self._folder.name,
                mode=self._mode,
                dir=self._folder,
                config=dumped(self._cfg),
                allow_val_change=True,
                reinit="create_new",
                settings=_SETTINGS,
            )
            note.write_text(self._run.id)
            self._url = self._run.url if self._mode == "online" else ""
        self._continues = True
        self._defined = {"step", "train_iter"}

    def _log(self, metrics: Mapping[str, float], axis: str) -> None:
        # W&B's own step cannot go back, as a resumed run does, and would drop those rows.
        for name in metrics.keys() - self._defined:
            self._defined.add(name)
            if "*" not in name:
                self._run.define_metric(name, step_metric=axis)
        self._run.log(dict(metrics))

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed_calls += 1
            self._reminder.warn("Weights & Biases failed, and training goes on. %s", describe(error))


@contextmanager
def _explaining_errors(action: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot {action} Weights & Biases: {first_line(error)} Correct that, {_WAYS_OUT}") from error


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {printable(str(name)): to_number(value) for name, value in metrics.items() if is_number(value)}


def _some_replies(step: int, rollouts: Sequence[Experience]) -> list[list[Any]]:
    groups = group_experiences(last_rows(rollouts))[:_GROUPS]
    return [
        [step, str(row.group), _as_text(row.prompt), row.completion, to_json(row.reward), row.finish_reason]
        for group in groups
        for row in group[:_REPLIES_PER_GROUP]
    ]


def _as_text(prompt: str | list[dict[str, Any]] | None) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message.get('role')}: {text_of(message.get('content'))}" for message in prompt or [])
