"""Engines, which sample from a model, and the workflows that call them."""

from .agents.run import AgentRun
from .engine import Completion, Engine, Request
from .episodes.episode import Episode, Reply
from .episodes.mcp_server import MCPServer
from .episodes.schema_tool import SchemaTool
from .episodes.toolbox import ToolEntry
from .episodes.workflows import WORKFLOW, Workflows
from .steering import generate

__all__ = [
    "WORKFLOW",
    "AgentRun",
    "Completion",
    "Engine",
    "Episode",
    "MCPServer",
    "Reply",
    "Request",
    "SchemaTool",
    "ToolEntry",
    "Workflows",
    "generate",
]
