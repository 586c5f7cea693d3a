"""What the middleware of one iteration share."""

from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, Any, Self

from ding_llm.display.objects import context_html, context_text

if TYPE_CHECKING:
    from ding_llm.data import Experience, Problem


@dataclass
class Context:
    """Takes any new attribute. Between iterations, everything that was not `keep`-ed resets."""

    total_step: int = 0

    def __post_init__(self) -> None:
        """Subclasses call `keep` here."""

    def keep(self, *keys: str) -> None:
        """Carry these attributes into every later iteration."""
        self.kept_keys.update(keys)

    def has_attr(self, key: str) -> bool:
        return hasattr(self, key)

    def renew(self) -> Self:
        """The context of the next iteration."""
        new = type(self)()
        new.keep(*self.kept_keys)
        for key in self.kept_keys:
            if self.has_attr(key):
                setattr(new, key, getattr(self, key))
        new.total_step = self.total_step + 1
        return new

    def _repr_html_(self) -> str:
        return context_html(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": context_text(self)}

    @property
    def kept_keys(self) -> set[str]:
        """The names of the fields that are carried into the next iteration."""
        # Made on first use, so that a subclass need not call super().__post_init__().
        kept: set[str] = vars(self).setdefault("_kept_keys", set())
        return kept

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...


@dataclass
class RLContext(Context):
    """What online and offline loops have in common."""

    train_iter: int = 0
    policy_version: int = 0
    train_data: Any = None
    train_output: Any = None
    eval_value: float = -inf
    last_eval_iter: int = -1
    last_eval_value: float = -inf
    eval_output: dict[str, Any] = field(default_factory=dict)
    info_for_logging: dict[str, Any] = field(default_factory=dict)
    wandb_url: str = ""

    def __post_init__(self) -> None:
        self.keep("train_iter", "policy_version", "last_eval_iter", "last_eval_value", "wandb_url")


@dataclass
class OnlineRLContext(RLContext):
    """For loops that collect their own data."""

    env_step: int = 0
    env_episode: int = 0
    collect_kwargs: dict[str, Any] = field(default_factory=dict)
    trajectory_end_idx: list[int] = field(default_factory=list)
    obs: Any = None
    action: Any = None
    inference_output: Any = None
    problems: "list[Problem] | None" = None
    trajectories: "list[Experience] | None" = None
    episodes: Any = None
    rollouts: "list[Experience] | None" = None
    """All that was collected in this iteration. Unlike `trajectories`, no filter or pusher takes from it."""
    fetched: "list[Experience] | None" = None
    """All that was taken from the buffer for this iteration's batches. None until a fetcher has tried."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.keep("env_step", "env_episode")


@dataclass
class OfflineRLContext(RLContext):
    """For loops over a fixed dataset."""

    trained_env_step: int = 0
    train_epoch: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.keep("trained_env_step", "train_epoch")
