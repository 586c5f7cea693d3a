"""Which keys may change when a run resumes."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ding_llm.errors import InputError, suggest
from ding_llm.scrub import HIDDEN, REFERENCE, scrubbed

from .environment import CHECKSUM, checksum
from .places import STORE_KEYS, absolute, relocated, with_absolute_paths
from .schema import Config, all_keys, covers

# They set where a run ends, or where and how fast it is computed, but not what a step means.
_MAY_CHANGE = """
    train.steps data.epochs data.encoding eval.every eval.stop_value checkpoint log wandb resume out
    model.device model.fast_path model.kernels model.compile
    train.tokens_per_microbatch train.activation_checkpointing lora.save
    rollout.engine rollout.max_concurrent_samples rollout.max_concurrent_episodes rollout.step_timeout_s vllm
    reward_workers reward_timeout_s reward_concurrency max_failed_steps train.max_nonfinite_steps buffer.lease_seconds
    buffer.max_retry_times buffer.max_retry_interval
    distributed.collectors distributed.learners distributed.evaluator distributed.address distributed.timeout_s
    distributed.gpus_per_collector distributed.gpus_per_learner distributed.max_restarts
""".split()  # noqa: SIM905
_VARIABLE = r"\$\{env:\w+\}"
_PLACEHOLDER = rf"(?:{HIDDEN}|{_VARIABLE})"
"""What a stored config has in place of a secret."""


def flat(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A dumped config by its dotted keys. One that an earlier release did not have gets its default."""
    defaults = Config().model_dump(mode="json")
    values = {}
    for key in all_keys():
        value, default = tree, defaults
        for part in key.split("."):
            default = default[part]
            value = value.get(part, default)
        values[key] = value
    return values


def checked_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Each key that differs between two dumped configs, with the change in words. Raises for one that may not.

    Another secret is no change, and neither is another spelling of a path.
    """
    before, now = scrubbed(before), scrubbed(now)  # Release 0.1.0 stored secrets.
    allowed = flat(now)["checkpoint.allow_changes"]
    _check_known(allowed)
    if "out" not in allowed:
        _check_stores(before, now)
    changes = _changes(before, now)
    refused = [key for key in changes if not covers([*_MAY_CHANGE, *allowed], key)]
    if refused:
        raise InputError(
            f"Resuming would change {'; '.join(changes[key] for key in refused)}. Undo that or choose another `out`. "
            f"If you mean it, set checkpoint.allow_changes=[{','.join(refused)}]."
        )
    return {key: words for key, words in changes.items() if key not in ("resume", "out")}


def may_change(key: str) -> bool:
    """Whether a run resumes with another value of this key."""
    return covers(_MAY_CHANGE, key)


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """As `checked_changes`, but nothing is refused."""
    return _changes(scrubbed(before), scrubbed(now))


def _check_known(allowed: list[str]) -> None:
    keys = all_keys()
    for name in allowed:
        if not any(covers([name], key) for key in keys):
            raise InputError(f"checkpoint.allow_changes names the unknown key {name!r}. {suggest(name, keys)}")


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """The keys that differ both as they were typed and with their paths resolved."""
    old, new = flat(before), flat(now)
    before_here = relocated(before, Path(now["out"]).expanduser(), before.get("started_in"))
    old_resolved, new_resolved = flat(with_absolute_paths(before_here)), flat(with_absolute_paths(now))
    changes = {}
    for key in new:
        words = list(_differences(key, old[key], new[key]))
        if words and any(_differences(key, old_resolved[key], new_resolved[key])):
            changes[key] = "; ".join(words)
    return changes


def _check_stores(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse a copy of a run that uses the original's store, as resuming cuts a store back."""
    folder = Path(now["out"]).expanduser()
    start = before.get("started_in") or _guess_start(before["out"], folder)
    original = absolute(before["out"], start)
    if original.resolve() == folder.resolve():
        return
    old, new = flat(with_absolute_paths(before, start)), flat(with_absolute_paths(now))
    for key in STORE_KEYS:
        if not new[key] or any(_differences(key, old[key], new[key])):
            continue
        # The original of a run on a database server may be on another machine.
        on_server = "://" in new[key].removeprefix("sqlite:///")
        if original.exists() or on_server:
            raise InputError(
                f"This run began in {original}, and resuming cuts back the store at {key}, which the original may "
                f"still need. Copy the store, and name the copy with checkpoint.allow_changes=[{key}]. "
                "If the original is done with it, set checkpoint.allow_changes=[out]."
            )


def _guess_start(out: str, folder: Path) -> str:
    """The directory that a relative `out` starts from, which release 0.1.0 did not store."""
    for directory in (Path.cwd(), *absolute(folder).parents):
        if os.path.isdir(absolute(out, directory) / "checkpoints"):
            return str(directory)
    return str(Path.cwd())


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    """Each single value that differs, in words. Those beside it may be secrets, and are not printed."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(f"{key}.{name}", old.get(name), new.get(name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{key}.{index}", old_item, new_item)
    elif old != new and not _same_but_for_secrets(old, new):
        yield f"{key} from {_shown(old)} to {_shown(new)}"


def _same_but_for_secrets(old: Any, new: Any) -> bool:
    """Whether two unequal values mean the same. A variable with a checksum matches its value, or any placeholder."""
    if CHECKSUM.search(str(old)) or CHECKSUM.search(str(new)):
        has_placeholder = any(re.fullmatch(_PLACEHOLDER, str(value)) for value in (old, new))
        return has_placeholder or _checksum_of(old) == _checksum_of(new)
    return _stands_for(old, new) or _stands_for(new, old)


def _checksum_of(value: Any) -> str:
    """The checksum that a stored value carries, or else that of the value."""
    stored = CHECKSUM.search(str(value))
    return stored[1] if stored else checksum(value)


def _stands_for(text: Any, other: Any) -> bool:
    """Whether `text` has placeholders, and is otherwise `other`, which may also lack the secrets."""
    if not isinstance(text, str) or not (HIDDEN in text or REFERENCE.search(text)):
        return False
    if REFERENCE.fullmatch(text) or (text == HIDDEN and other is None):
        return True
    if not isinstance(other, str):
        return False
    # Release 0.1.0 left a database's password out of its URL, and the driver can take one from elsewhere.
    if other == re.sub(rf":{_PLACEHOLDER}(?=@)|(?<=[?&])password={_PLACEHOLDER}&?", "", text):
        return True
    # Only another secret takes the place of a hidden one. A variable may also replace one that was not recognized.
    parts = [".*".join(map(re.escape, re.split(_VARIABLE, part))) for part in text.split(HIDDEN)]
    return re.fullmatch(f".*{_PLACEHOLDER}.*".join(parts), other) is not None


def _shown(value: Any) -> str:
    """A value for a message. Of a mapping, only the keys."""
    if isinstance(value, dict):
        return f"{{{', '.join(value)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return repr(value)
