"""Finds the solution in a model's reply, among prose, drafts and usage examples."""

import ast
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

# An opening fence may follow prose, and code may follow it on its line.
_OPENING = re.compile(r"(?P<before>.*?)(?P<fence>`{3,}|~{3,})[ \t]*(?P<after>.*)")
_TAG = re.compile(r"\{?\.?([\w+#-]*)\}?(?::\S+|(?:\s+(?:[\w-]+=\S+|\{[^}]*\}|[\w/-]+\.\w+))*)\s*")
_MARKED = re.compile(r"<(code|answer|solution)>(.*?)</\1>|\[(PYTHON|BEGIN)\](.*?)\[(?:/PYTHON|DONE)\]", re.DOTALL)
_CODE_START = re.compile(r"\s*(def |async def |class |import |from \S+ import |@\w|print\(|[\w, ]+ = )")
_SAME_LANGUAGE = [
    {"py", "python", "python3", "py3"},
    {"cpp", "cc", "cxx", "c++"},
    {"js", "mjs", "javascript", "node"},
    {"ts", "typescript"},
    {"rs", "rust"},
    {"go", "golang"},
    {"rb", "ruby"},
    {"cs", "c#", "csharp"},
    {"sh", "bash", "shell"},
]
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_READING, _WRITING = {"input", "stdin", "fileinput", "open"}, {"print", "stdout"}
_MOST_UNFENCED_PARSES = 200  # so that no reply takes long to read
_FILE_NAME = "<code to test>"

warnings.filterwarnings("ignore", module=_FILE_NAME)  # of a model's invalid escapes, for one


class _Block(NamedTuple):
    text: str
    tree: ast.Module

    def defined(self) -> set[str]:
        """Its functions and classes, without those that are mere signatures."""
        names = {node.name for node in self.tree.body if isinstance(node, _DEFINITIONS) and not _is_stub(node)}
        lambdas = [node for node in self.tree.body if isinstance(getattr(node, "value", None), ast.Lambda)]
        return names.union(*map(bound_names, lambdas))


def code_in(completion: str, language: str = "py", wanted: Collection[str] = ()) -> str:
    """The last block that defines a `wanted` name, or else the last program, with the blocks that it needs."""
    completion = completion.replace("\r\n", "\n")
    fenced = [] if language == "py" and parsed(completion) else list(_fenced(completion))
    tags = next((names for names in _SAME_LANGUAGE if language in names), {language})
    texts = [text for tag, text in fenced if tag in tags] or [text for tag, text in fenced if not tag]
    texts = texts or [text for _, text in fenced]
    if language != "py":  # a usage example is far shorter than the solution
        return [text for text in texts if 2 * len(text) >= max(map(len, texts))][-1] if texts else completion
    blocks = _python_blocks(texts)
    if not any(block.defined() & set(wanted) for block in blocks):
        elsewhere = _python_blocks([text for _, text in fenced]) + _unfenced(completion)
        if not blocks or any(block.defined() & set(wanted) for block in elsewhere):
            blocks = elsewhere
    if not blocks:
        return texts[-1] if texts else completion
    code = "".join(block.text for block in _solution(blocks, set(wanted)))
    return _with_guarded_examples(code) if wanted else code


def continued(prompt: str, completion: str, entry_point: str) -> str | None:
    """The solution if the prompt is code that ends in the head of `entry_point`, as in HumanEval, and else None."""
    tree = parsed(prompt)
    if tree is None or not tree.body or getattr(tree.body[-1], "name", None) != entry_point:
        return None
    code = code_in(completion, wanted=[entry_point])
    if (own := parsed(code)) is not None and entry_point in _Block(code, own).defined():
        return code if "__future__" in code else f"{prompt}\n{code}"
    body = textwrap.indent(code, "    ") if "```" in completion else completion
    blocks = _leading_code(f"{prompt.rstrip()}\n{body}".split("\n"))  # a base model keeps writing after the function
    return _with_guarded_examples(blocks[0].text) if blocks else code


def parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source, _FILE_NAME)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def bound_names(tree: ast.AST) -> set[str]:
    """In any scope."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler)) and node.name:
            names.add(node.name)
    return names


def used_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _words(tree: ast.AST) -> set[str]:
    return used_names(tree) | {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}


def _fenced(completion: str) -> Iterator[tuple[str, str]]:
    """Each block's language and text. The last may lack its closing fence."""
    lines = completion.split("\n")[::-1]
    while lines:
        if not (opening := _OPENING.fullmatch(lines.pop())):
            continue
        fence, after = opening["fence"], opening["after"]
        if fence in after:  # all on one line
            inside, _, rest = after.partition(fence)
            lines.append(rest)
            tag, code = _tag_and_code(inside)
            if code and _CODE_START.match(code):
                yield tag, code.strip() + "\n"
            continue
        tag, first = _tag_and_code(after)
        if opening["before"].strip() and (fence[0] == "~" or (first and not _CODE_START.match(first))):
            continue  # prose that speaks of fences
        quoted = re.fullmatch(r"(\s*> ?)+", opening["before"])
        body = [first] if _CODE_START.match(first) else []
        while lines:
            line = lines.pop().removeprefix(quoted[0] if quoted else "")
            code, found, rest = line.partition(fence)
            if found and _ends_code(body, code, rest):
                is_another_opening = not code.strip() and rest.strip().lower() in _SAME_LANGUAGE[0]
                lines.append(line if is_another_opening else rest.lstrip(fence[0]))
                body += [code] if code.strip() else []
                break
            body.append("" if quoted and line.strip() == ">" else line)
        yield tag, textwrap.dedent("\n".join(body)) + "\n"


def _ends_code(body: list[str], before: str, after: str) -> bool:
    """Whether a fence closes its block, and is not in a string or a comment."""
    text = textwrap.dedent("\n".join([*body, before]))
    if before.strip():
        return parsed(text) is not None and not ("#" in before and after) if re.search("[#'\"]", before) else True
    return not any(text.count(quotes) % 2 for quotes in ('"""', "'''")) or parsed(text) is not None


def _tag_and_code(after_fence: str) -> tuple[str, str]:
    if tag := _TAG.fullmatch(after_fence):
        return tag[1].lower(), ""
    word, _, rest = after_fence.partition(" ")
    return (word.lower(), rest.lstrip()) if word.lower() in _SAME_LANGUAGE[0] else ("", after_fence)


def _python_blocks(texts: list[str]) -> list[_Block]:
    blocks = []
    for text in texts:
        for variant in (text, re.split(r"^>>> ", text, maxsplit=1, flags=re.MULTILINE)[0]):
            if (tree := parsed(variant)) is not None and tree.body:
                blocks.append(_Block(variant, tree))
                break
    return blocks


def _unfenced(completion: str) -> list[_Block]:
    """All the text, or what is between tags, or else the stretches of it that are Python."""
    marked = [textwrap.dedent(match[2] or match[4] or "").strip() + "\n" for match in _MARKED.finditer(completion)]
    if blocks := _python_blocks([completion]) or _python_blocks(marked):
        return blocks
    # Fenced code that is not valid stays so: a part of it is not what the model gave.
    lines = re.sub(r"```.*?(```|\Z)", "", completion, flags=re.DOTALL).split("\n")
    starts = [number for number, line in enumerate(lines) if _CODE_START.match(line)]
    end = 0
    for start in starts[:_MOST_UNFENCED_PARSES]:
        if start >= end:
            indent = re.match(r"\s*", lines[start])[0]  # type: ignore[index]
            found = _leading_code([line.removeprefix(indent) for line in lines[start:]])
            blocks, end = blocks + found, start + sum(block.text.count("\n") for block in found)
    return blocks


def _leading_code(lines: list[str]) -> list[_Block]:
    """The first lines, up to the unindented one at which they stop being Python; nothing if there are none."""
    for _ in range(8):
        try:
            tree = ast.parse(text := "\n".join(lines) + "\n", _FILE_NAME)
        except SyntaxError as error:
            ends = [n for n, line in enumerate(lines[: error.lineno or 0]) if line.strip() and not line[0].isspace()]
            lines = lines[: ends[-1] if ends else 0]
        except (ValueError, RecursionError, MemoryError):
            break
        else:
            while tree.body and isinstance(last := tree.body[-1], ast.Expr | ast.AnnAssign) and _is_prose(last):
                text = "\n".join(lines[: tree.body.pop().lineno - 1]) + "\n"
            return [_Block(text, tree)] if tree.body else []
    return []


def _is_prose(node: ast.Expr | ast.AnnAssign) -> bool:
    """`Done` and `Note: easy` are valid Python."""
    return node.value is None or (isinstance(node, ast.Expr) and not isinstance(node.value, ast.Call))


def _is_stub(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    if isinstance(node, ast.ClassDef) and node.bases:
        return False
    return all(
        _is_stub(part)
        if isinstance(part, _DEFINITIONS)
        else isinstance(part, ast.Pass) or (isinstance(part, ast.Expr) and isinstance(part.value, ast.Constant))
        for part in node.body
    )


def _solution(blocks: list[_Block], wanted: set[str]) -> list[_Block]:
    """One choice for each name, so that a reply gains nothing by offering several."""
    numbers = range(len(blocks))
    definers = {name: number for number in numbers for name in blocks[number].defined()}
    chosen = {definers[name] for name in wanted & definers.keys()}
    if not chosen:
        programs = [n for n in numbers if _words(blocks[n].tree) & _WRITING]
        reading = [n for n in numbers if _words(blocks[n].tree) & _READING]
        assigning = [n for n in numbers if bound_names(blocks[n].tree) & wanted]
        both = [n for n in programs if n in reading]
        chosen = {(assigning or both or reading or programs or sorted(definers.values()) or numbers)[-1]}
        program = blocks[max(chosen)]
        if all(isinstance(node, _DEFINITIONS + _IMPORTS) for node in program.tree.body):  # it has yet to be called
            callers = [n for n in numbers[max(chosen) + 1 :] if used_names(blocks[n].tree) & program.defined()]
            chosen.update(callers[:1])
    binders = {name: number for number in numbers for name in _module_names(blocks[number].tree)}
    used: set[str] = set()
    bound: set[str] = set()
    added, last = set(chosen), max(chosen)  # a later block may mend a helper
    while added:
        for number in added:
            used |= used_names(blocks[number].tree)
            bound |= bound_names(blocks[number].tree)
        added = {definers[name] for name in used & definers.keys() if name not in bound or definers[name] > last}
        added |= {binders[name] for name in (used - bound - definers.keys()) & binders.keys()}
        added -= chosen
        chosen |= added
    return [blocks[number] for number in sorted(chosen)]


def _module_names(tree: ast.Module) -> set[str]:
    binding = (*_IMPORTS, ast.Assign, ast.AnnAssign, ast.Try)
    return set().union(*(bound_names(node) for node in tree.body if isinstance(node, binding)))


def _with_guarded_examples(code: str) -> str:
    """An example that fails, asks for input or exits must not keep the tests from importing what it shows."""
    if (tree := parsed(code)) is None:
        return code
    defined: set[str] = set()
    examples: list[ast.stmt] = []
    for node in tree.body:
        if isinstance(node, _DEFINITIONS):
            defined.add(node.name)
        elif isinstance(node, ast.ImportFrom) and {alias.name for alias in node.names} & defined:
            examples.append(node)
        elif isinstance(node, (*_IMPORTS, ast.Raise)) or "__name__" in used_names(node):
            continue
        elif examples or _words(node) & (defined | {"input", "stdin", "argv", "main", "testmod"}):
            examples.append(node)
    if not examples:
        return code
    for node in examples:
        guard = ast.parse("try: pass\nexcept BaseException:\n    if __name__ == '__main__': raise").body[0]
        guard.body = [node]  # type: ignore[attr-defined]
        tree.body[tree.body.index(node)] = guard
    try:
        return ast.unparse(tree) + "\n"
    except (RecursionError, ValueError):
        return code
