"""The workflow that plays an agent which is a program."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from ding_llm._core.image_refs import replaced
from ding_llm._core.programs import guarded_group, keep_tail, kill_tree, output_pipe
from ding_llm.cluster.scheduling import cores_per_process
from ding_llm.data.chat.messages import text_of
from ding_llm.data.images import as_pil, is_image
from ding_llm.errors import InputError
from ding_llm.rollout.episodes.episode import Episode
from ding_llm.rollout.episodes.runner import EpisodeRunner
from ding_llm.scrub import scrub

from .run import AgentRun, no_reply_error, play_agent, require_extra
from .session import AgentSession

_PROBLEM_VARIABLE = "DING_LLM_PROBLEM"
_START_S = 5.0
_LAST_OUTPUT_S = 1.0
_SHOWN_CHARACTERS = 2000


class AgentCommand:
    """Runs the program once for each episode, without a shell. All that it starts ends with the episode."""

    def __init__(self, command: Sequence[str]) -> None:
        require_extra()
        self._command = list(map(str, command))
        if not shutil.which(self._command[0]):
            raise InputError(
                f"agent_command starts {self._command[0]!r}, which is no program on the PATH or in {Path.cwd()}. "
                "Give the program and each argument as an item of a list, such as [python, my_agent.py]."
            )

    async def __call__(self, episode: Episode) -> None:
        await play_agent(episode, partial(self._run, episode.runner))

    async def _run(self, runner: EpisodeRunner, run: AgentRun, session: AgentSession) -> None:
        output = bytearray()
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ding-agent-")))
            problem_file, prompt_file = _write_problem(run, folder)
            write_end, reader = await stack.enter_async_context(output_pipe())
            reading = asyncio.create_task(keep_tail(reader, output))
            stack.callback(reading.cancel)
            stack.callback(lambda: run.info.update(output=_text(output)))
            stack.push_async_callback(asyncio.wait, [reading], timeout=_LAST_OUTPUT_S)

            # Programs start a few at a time, or all of them might take longer than their limit to load.
            starts = _starts(asyncio.get_running_loop())
            with runner.clock.paused():
                await starts.acquire()
            try:
                with write_end, prompt_file.open("rb") as prompt:
                    process = await asyncio.create_subprocess_exec(
                        *self._command,
                        stdin=prompt,
                        stdout=write_end,
                        stderr=write_end,
                        env=run.environment | {_PROBLEM_VARIABLE: str(problem_file)},
                        start_new_session=True,
                    )
                await stack.enter_async_context(guarded_group(process.pid, f"{_PROBLEM_VARIABLE}={problem_file}"))
                stack.callback(_kill_if_running, process)
                exiting = asyncio.create_task(process.wait())
                calling = asyncio.create_task(session.has_called.wait())
                stack.callback(calling.cancel)
                with runner.clock.waiting():
                    await asyncio.wait([exiting, calling], timeout=_START_S, return_when=asyncio.FIRST_COMPLETED)
            finally:
                starts.release()

            with suppress(TimeoutError):
                async with runner.clock.step_limit():
                    await asyncio.shield(exiting)
            status = process.returncode

        error: Exception
        if status is None:
            error = no_reply_error(runner.settings.step_timeout_s)
        elif status:
            error = RuntimeError(f"The agent's program ended with exit status {status}.")
        else:
            return
        error.add_note(f"Its last output:\n{_text(output)}")
        raise error


@cache
def _starts(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    return asyncio.Semaphore(2 * cores_per_process(1))


def _kill_if_running(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        kill_tree(process.pid)


def _write_problem(run: AgentRun, folder: Path) -> tuple[Path, Path]:
    """Write the problem as JSON, with a file for each image, and its prompt as text. Returns those two files."""
    images: list[Path] = []

    def as_file(value: Any) -> Any:
        if not is_image(value):
            return value
        images.append(folder / f"{len(images)}.png")
        as_pil(value).convert("RGB").save(images[-1])
        return str(images[-1])

    problem, prompt = run.problem, run.problem.prompt
    fields = {"prompt": prompt, "answer": problem.answer, "row": problem.row, "seed": run.seed, "sample": run.sample}
    problem_file, prompt_file = folder / "problem.json", folder / "prompt.txt"
    problem_file.write_text(json.dumps(replaced(fields, as_file), default=str), encoding="utf-8")
    text = prompt if isinstance(prompt, str) else "\n\n".join(text_of(message.get("content")) for message in prompt)
    prompt_file.write_text(text, encoding="utf-8")
    return problem_file, prompt_file


def _text(output: bytearray) -> str:
    return scrub(output.decode(errors="replace"))[-_SHOWN_CHARACTERS:]
