"""Agents on the real clients and on a real framework. As a program, this is one that reads its variables."""

import asyncio
import sys

import anthropic
import openai


def user(content):
    return {"role": "user", "content": content}


def streaming(run):
    client = anthropic.Anthropic(base_url=run.base_url, api_key=run.api_key)
    messages = [user(run.problem.prompt)]
    for _ in range(2):
        with client.messages.stream(model="claude", max_tokens=100, messages=messages) as stream:
            text = "".join(stream.text_stream)
        messages += [{"role": "assistant", "content": text}, user("Go on.")]
    return sum(text.encode()) % 7


def summarising(run):
    client = openai.OpenAI(base_url=run.base_url, api_key=run.api_key)

    def ask(messages):
        return client.chat.completions.create(model="gpt", messages=messages, temperature=0.2).choices[0].message

    messages = [user(run.problem.prompt)]
    for _ in range(3):
        if len(messages) > 3:
            messages = [user(f"So far: {ask([*messages, user('Summarise.')]).content}")]
        messages += [ask(messages), user("Go on.")]


async def delegating(run):
    async with openai.AsyncOpenAI(base_url=run.base_url, api_key=run.api_key) as client:

        async def ask(*messages):
            return (await client.chat.completions.create(model="gpt", messages=messages)).choices[0].message

        plan = await ask(user(run.problem.prompt))
        parts = await asyncio.gather(*(ask(user(f"Do part {number}: {plan.content}")) for number in range(3)))
        await ask(user(run.problem.prompt), plan, user("\n".join(part.content for part in parts)))


async def on_a_framework(run):
    import agents

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    async with openai.AsyncOpenAI(base_url=run.base_url, api_key=run.api_key) as client:
        agent = agents.Agent("Adder", tools=[add], model=agents.OpenAIChatCompletionsModel("gpt", client))
        config = agents.RunConfig(tracing_disabled=True)
        first = await agents.Runner.run(agent, run.problem.prompt, run_config=config)
        second = agents.Runner.run_streamed(agent, [*first.to_input_list(), user("Sure?")], run_config=config)
        async for _ in second.stream_events():
            pass


if __name__ == "__main__":
    question = user(sys.stdin.read())
    reply = openai.OpenAI().chat.completions.create(model="gpt", messages=[question]).choices[0].message
    history = [question, {"role": "assistant", "content": reply.content}, user("Sure?")]
    print(anthropic.Anthropic().messages.create(model="claude", max_tokens=100, messages=history).content[0].text)
