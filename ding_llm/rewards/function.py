"""A reward function in TRL's form or verl's: the arguments that it is given, and what its results mean."""

import difflib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from math import isfinite
from numbers import Real
from typing import Any, TypeAlias

import torch

from ding_llm._core.plugins import Registry, accepted
from ding_llm.config import Config
from ding_llm.data import Experience, Problem
from ding_llm.data.chat.messages import text_of
from ding_llm.data.chat.reasoning import split_reasoning
from ding_llm.data.chat.tool_text import with_calls_as_text
from ding_llm.data.chat.turns import reasoning_in
from ding_llm.data.columns import ANSWER_KEYS, matching, normal
from ding_llm.data.episodes import ENVIRONMENTS, joined
from ding_llm.data.images import as_pil
from ding_llm.errors import InputError, suggest
from ding_llm.scrub import scrub

from .judge import Judge
from .model import RewardModel
from .numeric import check_separators, numeric_reward, reference_number, reference_of
from .symbolic import math_verify_reward, reference_text
from .text import FormatReward, LengthReward, exact_answers, exact_match

RewardFn: TypeAlias = Callable[..., Any]
Rows: TypeAlias = Sequence[Experience]
"""Those of one episode."""
Call: TypeAlias = tuple[dict[str, Any], list[Any]]
"""Keyword arguments, and the list that gets what the function logs through them."""

REWARD_FN = Registry("reward")
for _name, _entry in {
    "numeric": numeric_reward,
    "exact_match": exact_match,
    "math_verify": math_verify_reward,
    "format": FormatReward,
    "length": LengthReward,
    "reward_model": RewardModel,
    "judge": Judge,
}.items():
    REWARD_FN.register_module(_name)(_entry)

_TRL_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
    "environments",
    "group_ids",
)
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info", "group_id")
_JUDGE_ADDRESS = {"url", "api_key"}
# The built-ins that read the answers, each with what raises ValueError for one that it cannot use.
_READERS = ((numeric_reward, reference_number), (exact_match, exact_answers), (math_verify_reward, reference_text))


@dataclass
class Score:
    """What one function gave one episode."""

    reward: float | None = None
    info: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    """What a call logged as a whole is with its first reply."""


class Function:
    """Adapts a reward of any form: TRL's lists, verl's single reply, or verl's batch."""

    def __init__(self, cfg: Config, reward: RewardFn | str, args: Mapping[str, Any], shared: Mapping[str, Any]) -> None:
        """`shared` are arguments for all parts of a sum, of which this takes those that it knows."""
        fn: Any = REWARD_FN.get(reward) if isinstance(reward, str) else reward
        builds_judge = isinstance(fn, type) and issubclass(fn, Judge)
        if builds_judge and args.keys() & _JUDGE_ADDRESS and shared.keys() & _JUDGE_ADDRESS:
            raise InputError(
                "A judge's url and api_key belong together, so that no key goes to another server. "
                "Give both in the reward's args, or both in the arguments of the problem or taskset."
            )
        if shared and callable(fn):
            args = {**args, **_taken(fn, shared)}
        self.given = set(args)
        if isinstance(fn, type):
            _check_args(fn, fn.__name__, args)
            fn = REWARD_FN.build(reward, args) if isinstance(reward, str) else fn(**args)
            args = {}
        if isinstance(fn, torch.nn.Module) and hasattr(fn, "name_or_path"):
            fn = RewardModel(fn)
        if not callable(fn):
            raise InputError(f"A reward is a function, a name or `file.py:function`, not {type(reward).__name__}.")
        self.fn = fn
        self._cfg = cfg
        self._args = dict(args)
        own_name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self.name: str = reward if isinstance(reward, str) and reward in REWARD_FN else own_name
        self._parameters = _named_parameters(fn)
        self._verl_single = "solution_str" in self._parameters
        self._verl_batch = "solution_strs" in self._parameters
        self._read_answer = next((reader for built_in, reader in _READERS if fn is built_in), None)
        self.is_built_in = bool(self._read_answer) or type(fn) in (FormatReward, LengthReward, RewardModel, Judge)
        self.is_judge = isinstance(fn, Judge)
        self.ranks: bool = self.is_judge and fn.ranks
        self.one_at_a_time = self._verl_single or fn is math_verify_reward or (self.is_judge and not self.ranks)
        self.is_async = any(map(inspect.iscoroutinefunction, (fn, inspect.unwrap(fn), type(fn).__call__)))
        _check_args(fn, self.name, args)

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse problems that lack something which the function needs."""
        columns = _columns(problems)
        if self._read_answer:
            self._check_answers(problems, columns)
            return
        supplied: Sequence[str] = _TRL_ARGUMENTS
        if self._verl_single or self._verl_batch:
            self._check_verl(problems, columns)
            supplied = _VERL_ARGUMENTS if self._verl_single else [f"{name}s" for name in _VERL_ARGUMENTS]
            columns = []
        for name, parameter in self._parameters.items():
            if (
                parameter.default is parameter.empty
                and name not in (*supplied, *columns, *self._args)
                and not matching(columns, [normal(name)])
            ):
                raise InputError(
                    f"The reward {self.name} needs {name!r}, which is neither a column ({', '.join(columns)}) "
                    f"nor one of {', '.join(supplied)}. Rename the argument, or give it a default."
                )

    def arguments(self, episodes: Sequence[Rows], trainer_state: Any) -> Call:
        """What to call the function with. All are copies, which it may edit. Replies share a PIL image."""
        logged: list[Any] = []
        if self._verl_single or self._verl_batch:
            arguments = self._verl_arguments(episodes)
        elif self.is_judge:
            arguments = _judge_arguments(episodes)
        else:
            arguments = self._trl_arguments(episodes, trainer_state, logged)
        arguments = accepted(self.fn, arguments)
        return arguments if self.is_built_in else as_pil(arguments), logged

    def scores(self, result: Any, logged: list[Any], size: int) -> list[Score]:
        """The scores in a call's result and log. One of the wrong form is an error at once."""
        values = [result] if self._verl_single else self._one_per_reply(result, size, "its result")
        scores = [self._to_score(value) for value in values]
        for kind, name, value in logged:
            if kind == "metric":
                scores[0].metrics.append((name, value))
            else:
                for score, note in zip(scores, self._one_per_reply(value, size, f"log_extra({name!r})"), strict=True):
                    score.info[name] = _scrubbed(note)
        return scores

    def _verl_arguments(self, episodes: Sequence[Rows]) -> dict[str, Any]:
        replies = [_verl_row(rows[-1]) for rows in episodes]
        names = list(_VERL_ARGUMENTS)
        if any(reply["ground_truth"] is None for reply in replies):  # Only a function with **kwargs gets this far.
            names.remove("ground_truth")
        if not self._parameters.keys() & {"group_id", "group_ids"}:  # Its **kwargs may go on to verl's own functions.
            names.remove("group_id")
        if self._verl_single:
            return {name: replies[0][name] for name in names} | self._args
        return {f"{name}s": [reply[name] for reply in replies] for name in names} | self._args

    def _trl_arguments(self, episodes: Sequence[Rows], trainer_state: Any, logged: list[Any]) -> dict[str, Any]:
        last_rows = [rows[-1] for rows in episodes]
        problems = [row.problem or Problem("") for row in last_rows]
        columns = _columns(problems)
        arguments = {key: [deepcopy(problem.row.get(key)) for problem in problems] for key in columns}
        for name in self._parameters.keys() - arguments.keys():  # A header may be in another case, or have spaces.
            if alike := matching(columns, [normal(name)]):
                arguments[name] = arguments[alike[0]]
        if self._read_answer:
            arguments["answer"] = list(map(self._answer_of, problems))
        parameter = self._parameters.get("environments")
        if any(row in ENVIRONMENTS for row in last_rows):
            arguments["environments"] = list(map(ENVIRONMENTS.get, last_rows))
        elif parameter and parameter.default is parameter.empty:
            arguments.setdefault("environments", [None] * len(last_rows))
        return {
            "group_ids": [row.group for row in last_rows],
            **arguments,
            **self._args,
            "prompts": [deepcopy((row.prompt if self.is_built_in else _prompt(row)) or "") for row in last_rows],
            "completions": list(map(_completion, last_rows)),
            "completion_ids": [joined(rows).completion_ids for rows in episodes],
            "trainer_state": trainer_state,
            "log_extra": lambda column, values: logged.append(("extra", column, values)),
            "log_metric": lambda name, value: logged.append(("metric", name, float(value))),
        }

    def _to_score(self, value: Any) -> Score:
        """Read a number, or a dict with a `score`. Its other entries are notes, and those that are numbers metrics."""
        notes = dict(value) if isinstance(value, Mapping) and "score" in value else {"score": value}
        score = Score(self._to_reward(notes.pop("score")))
        for name, note in notes.items():
            score.info[name] = _scrubbed(note)
            number = note.item() if getattr(note, "shape", None) == () else note
            if isinstance(number, Real):
                score.metrics.append((name, float(number)))
        return score

    def _one_per_reply(self, values: Any, size: int, what: str) -> Sequence[Any]:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != size:
            raise InputError(
                f"The reward {self.name} got {size} completions, so {what} must be a list of {size} values, "
                f"not {values!r:.60}."
            )
        return values

    def _to_reward(self, value: Any) -> float | None:
        try:
            return float(value) if value is not None and isfinite(value) else None
        except (TypeError, ValueError):
            raise InputError(
                f"The reward {self.name} returned {value!r:.60}. Return numbers, None, or dicts with a `score`."
            ) from None

    def _check_verl(self, problems: Sequence[Problem], columns: list[str]) -> None:
        for problem in problems:
            _extra_info(problem)
        asked = self._parameters.keys() & {"ground_truth", "ground_truths"} - self._args.keys()
        lacking = [problem for problem in problems if _lacks_answer(problem)]
        if not asked or not lacking:
            return
        if len(lacking) == len(problems) and len(matching(columns, ANSWER_KEYS)) > 1:
            self._check_answers(problems, columns)
        raise InputError(
            f"The reward {self.name} takes {min(asked)}, but {len(lacking)} of {len(problems)} problems have no answer "
            f"(first: {lacking[0].where}). Add the answers, or set data.answer_key to their column. "
            "If the function needs none, remove that argument from it."
        )

    def _answer_of(self, problem: Problem) -> Any:
        return reference_of(problem) if self.fn is numeric_reward else problem.answer

    def _check_answers(self, problems: Sequence[Problem], columns: list[str]) -> None:
        name = "numeric" if self.fn is numeric_reward else self.name
        if not columns and all(problem.answer is None for problem in problems):
            raise InputError(
                f"The {name} reward needs answers, and these problems have only prompts. Use another reward."
            )
        if self._cfg.data.answer_key is None and all(problem.answer is None for problem in problems):
            raise InputError(
                f"The {name} reward needs answers, and cannot tell which of {columns} holds them. "
                "Set data.answer_key, or reward=file.py:function."
            )
        for problem in problems:
            try:
                if problem.answer is None or not str(problem.answer).strip():
                    raise ValueError("the answer is missing")
                if self._read_answer:
                    self._read_answer(self._answer_of(problem))
            except ValueError as error:
                raise InputError(f"{problem.where}: {error}. Correct it, or set reward=file.py:function.") from None
        if self.fn is numeric_reward:
            check_separators(problems)


def _lacks_answer(problem: Problem) -> bool:
    """Whether the answer is missing or blank. verl's own format may have "" for a function that reads none."""
    return problem.answer is None or (not str(problem.answer).strip() and "reward_model" not in problem.row)


def _scrubbed(value: Any) -> Any:
    return scrub(value) if isinstance(value, str) else value


def _named_parameters(fn: Any) -> dict[str, inspect.Parameter]:
    variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    parameters = inspect.signature(fn).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind not in variadic}


def _taken(fn: Any, args: Mapping[str, Any]) -> dict[str, Any]:
    return {} if fn is numeric_reward else accepted(fn, args)  # Its **kwargs are only for other trainers' sake.


def _check_args(fn: Any, name: str, args: Mapping[str, Any]) -> None:
    """Refuse arguments that the function does not take, or would swallow as a misspelling of its own."""
    if not args:
        return
    named = _named_parameters(fn)
    own = [key for key in named if key not in (*_TRL_ARGUMENTS, *_VERL_ARGUMENTS, "answer")]
    for key in sorted(args.keys() - named.keys()):
        hint = suggest(key, own) if own else "It names none of its own."
        if not _taken(fn, {key: None}):
            raise InputError(f"The reward {name} has no argument {key!r}. {hint}")
        if difflib.get_close_matches(key.lower(), own, cutoff=0.75):
            raise InputError(
                f"The reward {name} would get {key!r} only in its **kwargs. {hint} "
                f"If not, make {key} a named argument of the function."
            )


def _extra_info(problem: Problem) -> Mapping[str, Any]:
    """verl's `extra_info`. A CSV file holds it as JSON text, and so do datasets whose rows differ in its keys."""
    given = value = problem.row.get("extra_info") or {}
    if isinstance(given, str):
        with suppress(ValueError):
            value = json.loads(given) or {}
    if not isinstance(value, Mapping):
        raise InputError(f"{problem.where}: extra_info is {given!r:.40}. Make it an object, or the JSON text of one.")
    return value


def _columns(problems: Sequence[Problem]) -> list[str]:
    return list(dict.fromkeys(key for problem in problems for key in problem.row))


def _after_prompt(experience: Experience) -> list[dict[str, Any]]:
    """The messages from the first reply on."""
    if not experience.messages:
        return [{"role": "assistant", "content": experience.completion}]
    given = experience.prompt
    begin = len(given) - 1 if isinstance(given, list) else 0
    if "agent_calls" in experience.info:  # It writes its own prompt, perhaps with examples of replies.
        begin = experience.info["agent_calls"]["first_reply"]
    replies = [index for index, message in enumerate(experience.messages) if message["role"] == "assistant"]
    first_reply = next((index for index in replies if index >= begin), -1)
    messages = deepcopy(experience.messages[first_reply:])
    last: dict[str, Any] = next((message for message in reversed(messages) if message["role"] == "assistant"), {})
    # A message may lack the marks of its reasoning, which the completion has.
    reasoning, answer = split_reasoning(experience.completion)
    content = last.get("content")
    if (
        reasoning
        and isinstance(content, str)
        and reasoning in reasoning_in(last) + content
        and content.endswith(answer)
    ):
        last["content"] = experience.completion
    return messages


def _prompt(experience: Experience) -> Any:
    """The prompt in the row's own form: a string stays one, though its images have made it a message."""
    return (experience.problem and experience.problem.text_prompt) or experience.prompt


def _completion(experience: Experience) -> Any:
    return _after_prompt(experience) if isinstance(_prompt(experience), list) else experience.completion


def _verl_row(experience: Experience) -> dict[str, Any]:
    problem = experience.problem or Problem("")
    messages = _after_prompt(experience)
    turns = len(messages) + 1  # As verl counts them: the prompt, and each message after it.
    return {
        "data_source": problem.row.get("data_source"),
        "solution_str": "\n".join(text_of(message.get("content")) for message in with_calls_as_text(messages)),
        "ground_truth": deepcopy(problem.answer),
        "extra_info": deepcopy(dict(_extra_info(problem))) | {"num_turns": turns},
        "group_id": experience.group,
    }


def _judge_arguments(episodes: Sequence[Rows]) -> dict[str, Any]:
    """Each whole conversation, split before its first reply, whatever form its prompt has."""
    last_rows = [rows[-1] for rows in episodes]
    completions = list(map(_after_prompt, last_rows))
    prompts = [
        row.messages[: -len(completion)] if row.messages else row.prompt or ""
        for row, completion in zip(last_rows, completions, strict=True)
    ]
    answers = [None if not row.problem or _lacks_answer(row.problem) else row.problem.answer for row in last_rows]
    return {"prompts": prompts, "completions": completions, "answer": answers}
