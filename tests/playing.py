"""Small environments, and tiny models that read any text through real chat templates."""

import itertools
import re
from importlib.resources import files

import gymnasium
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ding_llm.data import Problem
from ding_llm.rollout import Completion, Workflows


class Countdown(gymnasium.Env):
    """Speaks the tiny vocabulary. Step n gives n, plus 10 for each "a" in the action if `counts`."""

    def __init__(self, turns=3, counts=False, cut=False):
        self.turns, self.counts, self.cut = turns, counts, cut

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return f"{self.np_random.integers(1000)}?", {}

    def step(self, action):
        self.turn += 1
        over, reward = self.turn == self.turns, self.turn + 10 * action.count("a") * self.counts
        return f"{self.turn}=", reward, over and not self.cut, over and self.cut, {}


def seeds(count):
    return [Problem("", row={"seed": seed}, index=seed, draw=seed) for seed in range(count)]


def play(policy, problems=2, samples=None, **how):
    problems = seeds(problems) if isinstance(problems, int) else problems
    return policy.rollout(problems, samples, workflows=Workflows(policy.cfg, **how))


def shown(tokenizer, row):
    """The row's text, with « » around what is trained."""
    runs = itertools.groupby(zip(row.tokens.tolist(), row.action_mask, strict=True), lambda pair: pair[1])
    return "".join(("«{}»" if acts else "{}").format(tokenizer.decode([t for t, _ in run])) for acts, run in runs)


def template_source(name):
    """A real model's chat template, from the copies that TRL ships."""
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


def byte_tokenizer(template, eos, special):
    """One token for each byte."""
    backend = Tokenizer(
        models.BPE({byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    special = sorted(set(special) - {eos})
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token=eos, bos_token="<s>", extra_special_tokens=special
    )


def save_text_model(folder, template="smollm2", eos="<|im_end|>", **config):
    source = template and template_source(template)
    tokenizer = byte_tokenizer(source, eos, re.findall(r"<\|\w+\|>|<\w+_of_turn>", source or ""))
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 4096}
    tiny.save_model(folder, **sizes | config)
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return str(folder)


class ScriptedEngine:
    """Says given things, which no random model would: `script(prompt as text)`, or the next of a list per episode."""

    def __init__(self, tokenizer, script):
        self.tokenizer, self.script, self.done, self.said = tokenizer, script, [], {}
        self.ids = itertools.count()

    def submit(self, request):
        if callable(self.script):
            text = self.script(self.tokenizer.decode(request.prompt))
        else:
            text = next(self.said.setdefault(request.session, iter(self.script)))
        ids = [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]
        ids = ids[: next((place + 1 for place, token in enumerate(ids) if token in request.stop_ids), None)]
        kept = ids[: request.max_new_tokens]
        self.done.append(
            Completion(next(self.ids), kept, [-1.0] * len(kept), [0] * len(kept), "stop" if kept == ids else "length")
        )
        return self.done[-1].request_id

    def step(self):
        done, self.done = self.done, []
        return done

    def pending(self):
        return len(self.done)

    def release(self, session):
        pass

    def sleep(self):
        pass
