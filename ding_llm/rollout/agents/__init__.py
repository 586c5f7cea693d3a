"""Plays agents that were written against a chat API, and records their calls as episodes.

The way of one call:

1. `function.py` or `command.py` starts the agent with the URL of the endpoint and its episode's key.
2. `endpoint.py` finds the episode by that key, and `key_watch.py` checks that the call is that episode's own.
   `openai_api.py` or `anthropic_api.py` reads the body as a `ChatRequest`.
3. The episode's `AgentSession` (`session.py`) asks `call_tree.py` which earlier reply the call continues, has
   `prompts.py` make its token ids, applies the limits, and samples.
4. `replies.py` reads the sampled ids as a message. Once the endpoint has sent it, it joins the tree.
5. When the agent is over, each path of the tree becomes one row.
"""
