"""The tools that an agent may call: those that act in a sandbox, plain functions, and an environment's methods."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_type_hints

from posttrain.columns import Row
from posttrain.rewards.functions import load_callable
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

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """So that FILE.py:NAME may name a Tool as it may a function."""
        return self.run(*arguments, **named)

    @property
    def schema(self) -> Mapping[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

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
            kinds = [*kinds, "null"] if properties[name].get("nullable") else kinds
            if not any(type(value) in _JSON_TYPES.get(kind, ()) for kind in kinds):
                raise ValueError(f"the argument {name!r} of {self.name} must be of type {' or '.join(kinds)}")


@dataclass(frozen=True)
class Function(Tool):
    """`run(**arguments)`, sync or async, runs in this process. A method is called on the episode's own instance."""

    is_method: bool = False
    more: Mapping[str, Any] = field(default_factory=dict)  # what else transformers puts into its schema

    @property
    def schema(self) -> Mapping[str, Any]:
        return {**super().schema, "function": {**super().schema["function"], **self.more}}


AnyTool = Tool | Callable[..., Any] | str
Factory = Callable[[], Any] | str
Environments = Factory | Sequence[Factory] | Mapping[str, Factory]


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


def tool_schemas(tools: Sequence[AnyTool] = DEFAULT_TOOLS) -> list[Mapping[str, Any]]:
    """As the model sees them; for the "tools" of supervised conversations."""
    return [_as_tool(tool).schema for tool in tools]


class Environment:
    """As TRL's: each episode gets an instance, which has `reset`, perhaps `get_reward`, and tools as other methods."""

    def __init__(self, factory: Factory) -> None:
        self.factory = load_callable(factory, "environment") if isinstance(factory, str) else factory
        try:
            instance = self.factory()
        except Exception as error:
            raise ValueError(f"cannot make an environment by calling {factory!r}: {error!r}") from error
        name = getattr(self.factory, "__name__", "")
        self.name = name if name.isidentifier() else type(instance).__name__
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if name[0] != "_"]
        if "reset" not in names:
            raise ValueError(f"the environment {self.name} needs a method reset")
        self.has_reward = "get_reward" in names
        methods = (getattr(instance, name) for name in names if name not in ("reset", "get_reward"))
        self.tools = [_function(method, is_method=True) for method in methods]


class Toolbox:
    """The tools of each row. Without any tools or environments, they are the default ones."""

    def __init__(self, tools: Sequence[AnyTool] | None = None, environments: Environments = ()) -> None:
        if isinstance(environments, Mapping):
            self.environments = {name: Environment(factory) for name, factory in environments.items()}
        else:
            is_one = isinstance(environments, str) or not isinstance(environments, Sequence)
            factories: Any = [environments] if is_one else environments
            made = list(map(Environment, factories))
            self.environments = {environment.name: environment for environment in made}
            if len(self.environments) < len(made):
                raise ValueError("two environments have the same name")
        self._tools = list(map(_as_tool, DEFAULT_TOOLS if tools is None and not self.environments else tools or ()))
        for own in [environment.tools for environment in self.environments.values()] or [[]]:
            if not (names := [tool.name for tool in self._tools + own]) or len(set(names)) < len(names):
                raise ValueError("an agent needs at least one tool, and each tool its own name")
        self.needs_sandbox = not all(isinstance(tool, Function) for tool in self._tools)

    def environment(self, row: Row) -> Environment | None:
        """Of several, the one that the row names."""
        if len(self.environments) < 2:
            return next(iter(self.environments.values()), None)
        if not isinstance(name := row.get("environment"), str) or name not in self.environments:
            raise ValueError(f"the column environment must be one of {', '.join(self.environments)}; got {name!r}")
        return self.environments[name]

    def of_row(self, row: Row) -> list[Tool]:
        environment = self.environment(row)
        return self._tools + environment.tools if environment else self._tools

    @property
    def description(self) -> list[Any]:
        """All that decides a row's prompt."""
        own = ([name, tool_schemas(environment.tools)] for name, environment in self.environments.items())
        return [*tool_schemas(self._tools), *own]


def _as_tool(tool: AnyTool) -> Tool:
    if isinstance(tool, str):
        built_in = {own.name: own for own in DEFAULT_TOOLS}
        return built_in.get(tool) or _as_tool(load_callable(tool, "tool", list(built_in)))
    return tool if isinstance(tool, Tool) else _function(tool)


def _function(function: Any, is_method: bool = False) -> Function:
    from transformers.utils import get_json_schema

    if not inspect.isroutine(inspect.unwrap(function)):
        raise ValueError(f"a tool must be a function, a Tool or the name of one, got {function!r}")
    try:
        schema = get_json_schema(function)["function"]
    except Exception as error:  # transformers has exceptions of its own
        raise ValueError(
            f"the tool {function.__name__} needs type hints, and a docstring with each parameter under Args: {error}"
        ) from error
    for name, described in schema["parameters"]["properties"].items():
        if get_type_hints(function)[name] in (list, tuple):  # which transformers 5.17 calls objects
            described["type"] = "array"
    return Function(
        schema.pop("name"), schema.pop("description"), schema.pop("parameters"), function, is_method, schema
    )
