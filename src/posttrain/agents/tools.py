"""The tools that an agent may call, and the text of their results."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from posttrain.sandbox import AsyncSandbox

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


@dataclass(frozen=True)
class Tool:
    """`await run(sandbox, timeout, **arguments)` gives the result's text.

    It is called again on a resumption, so it must act only through the sandbox, and depend on nothing else.
    A ValueError or OSError is shown to the model; any other exception masks the episode.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema of type "object"
    run: Callable[..., Awaitable[str]]

    def check(self, arguments: Mapping[str, Any]) -> None:
        """The arguments' names and outermost types."""
        properties = self.parameters.get("properties", {})
        if missing := [name for name in self.parameters.get("required", ()) if name not in arguments]:
            raise ValueError(f"{self.name} needs the argument {missing[0]!r}")
        for name, value in arguments.items():
            if name not in properties:
                raise ValueError(f"{self.name} has no argument {name!r}")
            kinds = properties[name].get("type", list(_JSON_TYPES))
            kinds = [kinds] if isinstance(kinds, str) else kinds
            if not any(type(value) in _JSON_TYPES[kind] for kind in kinds):
                raise ValueError(f"the argument {name!r} of {self.name} must be of type {' or '.join(kinds)}")


async def _bash(box: AsyncSandbox, timeout: float, command: str) -> str:
    result = await box.shell(command, timeout)
    parts = [output.decode(errors="replace").removesuffix("\n") for output in (result.stdout, result.stderr) if output]
    if result.truncated:
        parts.append("[the rest of the output was dropped]")
    if result.timed_out:
        parts.append(f"[killed after {timeout:g} seconds]")
    elif result.exit_code:
        parts.append(f"[exit code {result.exit_code}]")
    return "\n".join(parts) or "[no output]"


async def _write_file(box: AsyncSandbox, timeout: float, path: str, content: str) -> str:
    await box.write_file(path, content)
    return f"Wrote {path}."


def _texts(**descriptions: str) -> dict[str, Any]:
    properties = {name: {"type": "string", "description": text} for name, text in descriptions.items()}
    return {"type": "object", "properties": properties, "required": list(descriptions)}


BASH = Tool(
    "bash",
    "Run a command in a shell that keeps its folder and variables between calls. There is no network.",
    _texts(command="The command."),
    _bash,
)
WRITE_FILE = Tool(
    "write_file",
    "Create or replace a file.",
    _texts(path="Absolute, or relative to the folder that the shell started in.", content="All of its text."),
    _write_file,
)
DEFAULT_TOOLS = (BASH, WRITE_FILE)


def tool_schemas(tools: Sequence[Tool] = DEFAULT_TOOLS) -> list[dict[str, Any]]:
    """As the model sees them; for the "tools" of supervised conversations."""
    functions = ({"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in tools)
    return [{"type": "function", "function": function} for function in functions]
