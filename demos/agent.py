"""GRPO teaches SmolLM2 to look people up, through an agent on OpenAI's Agents SDK and an MCP server.

It needs the extra `agents` and the package openai-agents. Takes key=value settings, such as seed=1.
"""

import random
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from agents import Agent, AgentsException, ModelSettings, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from episode_report import report
from mcp_servers.directory import room_of
from openai import AsyncOpenAI

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

CONFIG = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "rollout": {"prompts_per_step": 4, "samples_per_prompt": 8, "max_new_tokens": 20},
    "train": {"steps": 10, "lr": 1e-5},
    "eval": {"max_problems": 64, "samples_per_prompt": 1},
}
TRAINING_NAMES = "Ada Ben Cleo Dan Eva Finn Gus Hana Ivan Jade Kim Leo Mia Noah Olga Paul Rosa Sam Tina Uma"
HELD_OUT_NAMES = "Alan Beth Carl Dora Emil Faye Gina Hugo Iris Jack Kate Liam Mark Nina Omar Ruth"
SURNAMES = "Adams Brown Clark Davis Evans Green Hill Jones"
# The agent makes these turns up, so they are never trained.
EXAMPLE = [
    {"role": "user", "content": "Which room is Zoe West in?"},
    {"type": "function_call", "call_id": "example", "name": "find_room", "arguments": '{"person": "Zoe West"}'},
    {"type": "function_call_output", "call_id": "example", "output": "Zoe West is in room 42."},
    {"role": "assistant", "content": "Room 42."},
]


async def receptionist(run, directory_url):
    """An ordinary agent. Only the client's URL and key, and the reward, have to do with training."""
    async with (
        AsyncOpenAI(base_url=run.base_url, api_key=run.api_key) as client,
        MCPServerStreamableHttp({"url": directory_url, "timeout": 60}, client_session_timeout_seconds=60) as directory,
    ):
        agent = Agent(
            name="Receptionist",
            model=OpenAIChatCompletionsModel(run.model, client),
            mcp_servers=[directory],
            model_settings=ModelSettings(tool_choice="required"),  # It holds until a tool has been called.
        )
        try:
            result = await Runner.run(agent, [*EXAMPLE, {"role": "user", "content": run.problem.prompt}], max_turns=2)
        except AgentsException:  # The model called an unknown tool, or kept on calling.
            return 0
    room = str(run.problem.answer)
    outputs = [str(item.output) for item in result.new_items if item.type == "tool_call_output_item"]
    return 0.2 * bool(outputs) + 0.3 * any(room in output for output in outputs) + 0.5 * (room in result.final_output)


def make_problems(names):
    people = [f"{name} {surname}" for name in names.split() for surname in SURNAMES.split()]
    random.Random(0).shuffle(people)
    return [{"prompt": f"Which room is {person} in?", "answer": room_of(person)} for person in people]


@contextmanager
def directory_server():
    """Run the MCP server as a program of its own, and give its URL."""
    program = Path(__file__).parent / "mcp_servers" / "directory.py"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor = listener.fileno()
        with subprocess.Popen([sys.executable, program, str(descriptor)], pass_fds=[descriptor]) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            finally:
                server.kill()


def main(cfg):
    set_tracing_disabled(True)
    mw.ding_init(cfg)
    policy = LLMPolicy(cfg)
    buffer = mw.experience_buffer(cfg)
    with directory_server() as url, task.start(ctx=OnlineRLContext()):
        agent = partial(receptionist, directory_url=url)
        task.use(mw.interaction_evaluator(cfg, policy, make_problems(HELD_OUT_NAMES), agent=agent))
        task.use(mw.problem_fetcher(cfg, make_problems(TRAINING_NAMES)))
        task.use(mw.rollout_collector(cfg, policy, agent=agent))
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    report(cfg, task.ctx)


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
