"""Agent rollouts: turns of generation and tool calls, which resume exactly. This loads no torch."""

from posttrain.agents.episode import AgentConfig, Episode, Task
from posttrain.agents.loop import arun_agents, forget_sandboxes, run_agents
from posttrain.agents.tools import BASH, DEFAULT_TOOLS, WRITE_FILE, AnyTool, Tool, Toolbox, tool_schemas

__all__ = [
    "BASH",
    "DEFAULT_TOOLS",
    "WRITE_FILE",
    "AgentConfig",
    "AnyTool",
    "Episode",
    "Task",
    "Tool",
    "Toolbox",
    "arun_agents",
    "forget_sandboxes",
    "run_agents",
    "tool_schemas",
]
