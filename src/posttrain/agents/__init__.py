"""Agent rollouts: turns of generation and tool calls in a sandbox, which resume exactly. This loads no torch."""

from posttrain.agents.episode import AgentConfig, Episode, Task
from posttrain.agents.loop import arun_agents, forget_sandboxes, run_agents
from posttrain.agents.tools import BASH, DEFAULT_TOOLS, WRITE_FILE, Tool, tool_schemas

__all__ = [
    "BASH",
    "DEFAULT_TOOLS",
    "WRITE_FILE",
    "AgentConfig",
    "Episode",
    "Task",
    "Tool",
    "arun_agents",
    "forget_sandboxes",
    "run_agents",
    "tool_schemas",
]
