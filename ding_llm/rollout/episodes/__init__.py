"""Plays workflows: attempts at a problem that may take several replies, tool calls or environment steps.

The way of one episode:

1. `workflows.py` chooses the problem's workflow, which `plan.py` builds: `env_loop.py`, `openenv_loop.py`,
   `tool_loop.py`, one of `rollout/agents/` or the user's own `async def`. `toolbox.py` gives it its tools, those of
   MCP servers included. A problem that needs only one reply skips all that follows, in `single_turn.py`.
2. `driver.py` starts the workflow on the background event loop, and steps the engine on the caller's thread.
3. The workflow is given an `Episode` (`episode.py`), which is all that users see. `episode.reply()` has `history.py`
   turn the messages into token ids, and passes those to the episode's `EpisodeRunner` (`runner.py`).
4. The runner applies the limits, builds the `Request`, awaits its completion from the driver, and records the `Turn`.
   It also makes blocking calls (`step_thread.py`) and keeps the deadlines (`clock.py`).
5. Once all episodes are over, `rows.py` turns the turns of each into `Experience`s.
"""
