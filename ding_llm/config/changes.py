"""Which keys may change when a run resumes."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ding_llm.errors import InputError, suggest
from ding_llm.scrub import HIDDEN, REFERENCE, scrubbed

from .environment import CHECKSUM, checksum
from .places import STORES, absolute, relocated, with_absolute_paths
from .schema import Config, all_keys

# They set where a run ends, or where and how fast it is computed, but not what a step means.
_SAFE = """
    train.steps data.epochs data.encoding eval.every eval.stop_value checkpoint log wandb resume out
    model.device model.fast_path model.kernels model.compile
    train.tokens_per_microbatch train.activation_checkpointing lora.save
    rollout.engine rollout.max_concurrent_samples rollout.max_concurrent_episodes rollout.step_timeout_s vllm
    reward_workers reward_timeout_s max_failed_steps train.max_nonfinite_steps buffer.lease_seconds
    buffer.max_retry_times buffer.max_retry_interval
    distributed.collectors distributed.learners distributed.evaluator distributed.address distributed.timeout_s
    distributed.gpus_per_collector distributed.gpus_per_learner distributed.max_restarts
""".split()  # noqa: SIM905
_STAND_IN = rf"(?:{HIDDEN}|\$\{{env:\w+\}})"


def flat(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A dumped config by its dotted keys. One that an earlier release did not have gets its default."""
    defaults, values = Config().model_dump(mode="json"), {}
    for key in all_keys():
        own, default = tree, defaults
        for part in key.split("."):
            own, default = own.get(part, default[part]), default[part]
        values[key] = own
    return values


def checked_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Each key that differs between two dumped configs, with the change in words. Raises for one that may not.

    Another secret is no change, and neither is another spelling of a path.
    """
    before, now = scrubbed(before), scrubbed(now)  # Release 0.1.0 stored them.
    old, new = flat(before), flat(now)
    for key in (allowed := new["checkpoint.allow_changes"]):
        if not any(_covers(key, known) for known in new):
            raise InputError(f"checkpoint.allow_changes names the unknown key {key!r}. {suggest(key, new)}")
    if "out" not in allowed:
        _check_stores(before, now)
    here = relocated(before, Path(now["out"]).expanduser(), before.get("started_in"))
    old_places, new_places = flat(with_absolute_paths(here)), flat(with_absolute_paths(now))
    changes = {
        key: "; ".join(words)
        for key in new
        if (words := list(_differences(key, old[key], new[key])))
        and any(_differences(key, old_places[key], new_places[key]))
    }
    if refused := [key for key in changes if not any(_covers(prefix, key) for prefix in (*_SAFE, *allowed))]:
        raise InputError(
            f"Resuming would change {'; '.join(changes[key] for key in refused)}. Undo that or choose another `out`. "
            f"If you mean it, set checkpoint.allow_changes=[{','.join(refused)}]."
        )
    return {key: words for key, words in changes.items() if key not in ("resume", "out")}


def _check_stores(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Resuming cuts a store back, so a copy of a run must not use the original's."""
    folder = Path(now["out"]).expanduser()
    start = before.get("started_in") or _start_of(before["out"], folder)
    original = absolute(before["out"], start)
    if original.resolve() == folder.resolve():
        return
    old, new = flat(with_absolute_paths(before, start)), flat(with_absolute_paths(now))
    for key in (f"buffer.{name}" for name in STORES):
        if not new[key] or any(_differences(key, old[key], new[key])):
            continue
        # The original of a run on a database server may be on another machine.
        if original.exists() or "://" in new[key].removeprefix("sqlite:///"):
            raise InputError(
                f"This run began in {original}, and resuming cuts back the store at {key}, which the original may "
                f"still need. Copy the store, and name the copy with checkpoint.allow_changes=[{key}]. "
                "If the original is done with it, set checkpoint.allow_changes=[out]."
            )


def _start_of(out: str, folder: Path) -> str:
    """Release 0.1.0 did not store the directory that its `out` starts from."""
    places = (Path.cwd(), *absolute(folder).parents)
    return str(next((place for place in places if os.path.isdir(absolute(out, place) / "checkpoints")), Path.cwd()))


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    """They name single values, so that those beside them, which may be secrets, are not printed."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{key}.{name}", old.get(name), new.get(name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{key}.{index}", *pair)
    elif old != new and not _is_same(old, new):
        yield f"{key} from {_shown(old)} to {_shown(new)}"


def _is_same(old: Any, new: Any) -> bool:
    """A variable with a checksum is the same as its value, or as a secret."""
    marks = [CHECKSUM.search(str(value)) for value in (old, new)]
    if any(marks):
        sums = [mark[1] if mark else checksum(value) for mark, value in zip(marks, (old, new), strict=True)]
        return sums[0] == sums[1] or any(re.fullmatch(_STAND_IN, str(value)) for value in (old, new))
    return _stands_for(old, new) or _stands_for(new, old)


def _stands_for(text: Any, other: Any) -> bool:
    """Whether the two are the same but for secrets, which the other may also lack."""
    if not isinstance(text, str) or not (HIDDEN in text or REFERENCE.search(text)):
        return False
    if REFERENCE.fullmatch(text) or (text == HIDDEN and other is None):
        return True
    # Release 0.1.0 left a database's password out of its URL, and the driver can take one from elsewhere.
    without = re.sub(rf":{_STAND_IN}(?=@)|(?<=[?&])password={_STAND_IN}&?", "", text)
    # Only another secret takes the place of a hidden one. A variable may also replace one that was not recognized.
    parts = [".*".join(map(re.escape, re.split(r"\$\{env:\w+\}", part))) for part in text.split(HIDDEN)]
    pattern = f".*{_STAND_IN}.*".join(parts)
    return isinstance(other, str) and (other == without or re.fullmatch(pattern, other) is not None)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(value)}}}"
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, list) else repr(value)


def _covers(prefix: str, key: str) -> bool:
    return f"{key}.".startswith(f"{prefix}.")
