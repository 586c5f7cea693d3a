"""What a config that is made again, by a cell that is run again, changes in the run."""

from pydantic import BaseModel

from ding_llm.config import Config
from ding_llm.config.changes import flat
from ding_llm.config.environment import dumped

# A policy reads these when it is made or loads, so changing them under it would have no effect, or half of one.
POLICY_KEYS = (
    *("model.", "lora.", "critic.", "algorithm.", "vllm.", "distributed.", "rollout.engine"),
    *("rollout.max_concurrent_samples", "train.betas", "train.weight_decay", "train.activation_checkpointing"),
    "train.optimizer",
)


def changes(before: Config, now: Config) -> dict[str, str]:
    """Each key that differs, but for `out`, with its change in words."""
    old = flat(dumped(before))
    new = flat(dumped(now))
    return {key: f"{key} from {old[key]!r} to {new[key]!r}" for key in new if key != "out" and old[key] != new[key]}


def merge(held: BaseModel, given: BaseModel) -> None:
    """Give `held` the values of `given`, and `given` its sections, so that the user may go on with either."""
    # Past pydantic's assignment, which would count every key as one that the user has set.
    held_values = vars(held)
    given_values = vars(given)
    for name, value in given_values.items():
        if isinstance(value, BaseModel) and type(held_values[name]) is type(value):
            merge(held_values[name], value)
            given_values[name] = held_values[name]
        else:
            held_values[name] = value
    held.model_fields_set.update(given.model_fields_set)
