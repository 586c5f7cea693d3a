"""The sizes of a step's rows, as far as memory and time depend on them."""

from dataclasses import dataclass, field

from ding_llm.config import Config

# Where the config sets no limit.
_PROMPT_TOKENS = 512
_EXAMPLE_TOKENS = 2048
_TYPICAL_REPLY_TOKENS = 512


@dataclass(frozen=True)
class Workload:
    """The mean sizes of a step's rows."""

    groups: float
    samples: float
    """Episodes in a group."""
    preamble: float
    """Tokens that all prompts begin with."""
    prompt: float
    rest: float
    """Tokens of an episode after its prompt."""
    longest_row: int
    longest_episode: int = field(default=0, kw_only=True)
    """Where episodes have no limit, one with all its turns. Only the size of a training pass goes by it."""

    @staticmethod
    def at_limits(cfg: Config, data: str, context: int) -> "Workload":
        """The step in which each row is as long as the config allows. `data` is the preset's kind of data."""
        if data != "problems":
            row = min(cfg.data.max_tokens or _EXAMPLE_TOKENS, context)
            return Workload(cfg.train.rows_per_batch, 2 if data == "pairs" else 1, 0, 0, row, row)
        rollout = cfg.rollout
        prompt = cfg.data.max_prompt_tokens or min(_PROMPT_TOKENS, context // 2)
        row = min(rollout.max_episode_tokens or prompt + rollout.max_new_tokens, context)
        prompt = min(prompt, max(row - rollout.max_new_tokens, row // 2))  # It leaves room for the reply.
        episode = 0
        if cfg.plays_episodes and not rollout.max_episode_tokens:  # Nothing says how long observations are.
            episode = min(prompt + rollout.max_turns * rollout.max_new_tokens, context)
        rest = max(row - prompt, 1)
        return Workload(
            rollout.prompts_per_step, rollout.samples_per_prompt, 0, prompt, rest, row, longest_episode=episode
        )

    @property
    def episodes(self) -> float:
        return self.groups * self.samples

    @property
    def typical_rest(self) -> float:
        """Most replies end well before a generous limit."""
        return min(self.rest, _TYPICAL_REPLY_TOKENS)

    def tokens(self, shared: bool) -> float:
        """The tokens that go through the model in one pass over the step, with prefixes `shared` or not."""
        if not shared:
            return self.episodes * (self.prompt + self.rest)
        return self.preamble + self.groups * (self.prompt - self.preamble + self.samples * self.rest)
