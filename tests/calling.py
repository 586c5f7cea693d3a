"""The official clients as an agent builds them, and ways to play one."""

import ssl

import anthropic
import openai
from playing import play, shown

from ding_llm.data import Problem

ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}},
}
OPENAI_TOOLS = [{"type": "function", "function": ADD}]
ANTHROPIC_TOOLS = [{"name": "add", "description": "Adds.", "input_schema": ADD["parameters"]}]
CALL = '<tool_call>{"name":"add","arguments":{"b":3,"a":2.0}}</tool_call>'  # Not spelled as any template would.
# Each client would load the certificates anew, which takes longer than its calls.
_TLS = ssl.create_default_context()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def openai_client(run, kind=openai.OpenAI, **options):
    if kind is openai.OpenAI and "http_client" not in options:
        options["http_client"] = openai.DefaultHttpxClient(verify=_TLS)
    return kind(**{"base_url": run.base_url, "api_key": run.api_key, "max_retries": 0} | options)


def anthropic_client(run, **options):
    return anthropic.Anthropic(**{"base_url": run.base_url, "api_key": run.api_key, "max_retries": 0} | options)


def chat(client, *messages, **options):
    return client.chat.completions.create(**{"model": "any", "messages": list(messages)} | options)


def say(client, *messages, **options):
    """The reply as a message to send back."""
    return assistant(chat(client, *messages, **options).choices[0].message.content)


def message(client, *messages, **options):
    return client.messages.create(**{"model": "any", "max_tokens": 999, "messages": list(messages)} | options)


def episode_of(policy, agent):
    """The rows of one episode. An error of the agent is raised here."""
    return play(policy, [Problem("Q", draw=0)], 1, agent=agent)


def trained(policy, rows):
    """For each row, the text of each of its trained replies, without the stop token."""
    texts = [shown(policy.tokenizer, row).replace(policy.tokenizer.eos_token, "") for row in rows]
    return [text.replace("»", "«").split("«")[1::2] for text in texts]


def in_turn(*replies):
    """A script that gives these replies in the order of the requests, whatever their branch."""
    remaining = iter(replies)
    return lambda prompt: next(remaining)
