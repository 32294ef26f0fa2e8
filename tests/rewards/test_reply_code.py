import random
import re

import pytest

from posttrain.rewards.unit_tests.reply_code import code_in, continued

RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
BLOCK = f"```python\n{RIGHT}```"
LAYOUTS = [
    RIGHT,
    f"{BLOCK}\nUsage:\n```python\nprint(add(1, 2))\n```\nIt prints\n```\n3\n```",
    f"{BLOCK}\n```python\nfrom solution import add\nresult = add(int(input()), 2)\n```",
    f"{BLOCK}\n```python\ndef main():\n    print(add(1, 2))\n\nmain()\n```",
    f"{BLOCK}\n```python\nimport pytest\nfrom my_module import add\ndef test_add():\n    assert add(1, 1) == 2\n```",
    f"{BLOCK}\n```python\n>>> add(1, 2)\n3\n```",
    f"{BLOCK}\nIts signature is\n```python\ndef add(a: int, b: int) -> int: ...\n```",
    f"```python\nadd(1, 2)\n```\nshould be 3, so:\n{BLOCK}",
    f"```python\nimport missing\n{WRONG}```\nNo, wait.\n{BLOCK}",
    f"Here is the code: {BLOCK}",
    f"Here is the code:{BLOCK} Hope that helps!\n",
    f"Sure! ```python\n{RIGHT.rstrip()}``` and then ```python\nprint(add(1, 2))```",
    "Use ```def add(a, b): return a + b``` for it.",
    "```python def add(a, b): return a + b```",
    f"```python {RIGHT}```",
    f"```{RIGHT}```",
    f"I put it in ``` fences, as asked.\n{BLOCK}",
    f"I call it ```add```:\n{BLOCK}",
    f"Wrap it in ```python and close it.\n\n{BLOCK}",
    f"~~~python\n{RIGHT}~~~",
    f"``` Python\n{RIGHT}```",
    f'```python title="add.py"\n{RIGHT}```',
    f"```python:solution.py\n{RIGHT}```",
    f"```\n{RIGHT}```\nThen:\n```python\nadd(1, 2)\n```",
    f"```bash\npip install nothing\n```\n```py\n{RIGHT}```\n```sh\npython solution.py\n```",
    f"```python\n{RIGHT}",
    f"```python\n{RIGHT}\n```python\nprint(add(1, 2))\n```",
    BLOCK.replace("\n", "\r\n"),
    "1. Code:\n   ```py\n   def add(a, b):\n       return a + b\n   ```\n2. Done",
    "> ```python\n> def add(a, b):\n>\n>     return a + b\n> ```",
    '```python\ndef add(a, b):\n    """Use:\n```\nadd(1, 2)\n```\n"""\n    return a + b\n```',
    "```python\ndef add(a, b):\n    fence = '```'  # or ``` so\n    return a + b\n```",
    "```python\nimport operator\n```\nThen\n```python\ndef add(a, b): return operator.add(a, b)\n```",
    "```python\ndef add(a, b): return plus(a, b)\n```\nwith\n```python\ndef plus(a, b): return a + b + ZERO\n```"
    "\n```python\nZERO = 0\n```",
    "```python\ndef plus(a, b): return 0\ndef add(a, b): return plus(a, b)\n```\nFix:\n"
    "```python\ndef plus(a, b): return a + b\n```",
    "```python\nadd = lambda a, b: a + b\n```\n```python\nprint(add(1, 2))\n```",
    f"```python\n{RIGHT}\na = int(input())\nprint(a)\nassert add(1, 1) == 3\nexit()\n```",
    f"```python\n{RIGHT}\n>>> add(1, 2)\n3\n```",
    f"Here's how I'd do it:\n\n{RIGHT}\nThat's all; it adds them.",
    f"{RIGHT}\nDone\n\nCall it like so:\n```python\nadd(1, 2)\n```",
    "The function:\n\n    def add(a, b):\n        return a + b\n\nIt adds.",
    f"<answer>{RIGHT}</answer>",
    f"Sure. <code>\n{RIGHT}</code>",
    f"<think>maybe\n```python\n{WRONG}```</think><answer>{BLOCK}</answer>",
]


def run(code):
    names = {"__name__": "solution", "input": lambda: 1 / 0, "exit": lambda: 1 / 0}
    exec(code, names)
    return names


@pytest.mark.parametrize("reply", LAYOUTS)
def test_right_code_is_found_however_it_is_laid_out(reply):
    assert run(code_in(reply, wanted={"add"}))["add"](1, 2) == 3


def test_of_several_solutions_only_the_last_counts():
    assert run(code_in(f"{BLOCK}\nor\n```python\n{WRONG}```", wanted={"add"}))["add"](1, 2) == -1


@pytest.mark.parametrize("flaw", ["import missing", "raise RuntimeError", "1 / 0", "def ("])
def test_a_flaw_that_is_no_example_stays(flaw):
    with pytest.raises((ImportError, RuntimeError, ZeroDivisionError, SyntaxError)):
        run(code_in(f"```python\n{RIGHT}{flaw}\n```", wanted={"add"}))


@pytest.mark.parametrize(
    ("reply", "language", "code"),
    [
        ("x = 1", "py", "x = 1"),
        ('"""\n```\nx\n```\n"""\nprint(1)', "py", '"""\n```\nx\n```\n"""\nprint(1)'),
        ("```\ndef f(): print(input())\n```\nRun it:\n```\nf()\n```", "py", "def f(): print(input())\nf()\n"),
        ("```python\nold\n```\nBetter:\n```Python\nnew\n```\nIt prints\n```\n3\n```", "py", "new\n"),
        ("```\nplain\n```\n```sh\nrun\n```", "py", "plain\n"),
        ("````python\ns = '''\n```\n'''\n````", "py", "s = '''\n```\n'''\n"),
        ("```python\nprint(input())\n```\nTry\n```python\nprint(3)\n```", "py", "print(input())\n"),
        (
            "So: ```c++\nint main() { return 0; }\n```\n```cpp\nf();\n```\n```\n3\n```",
            "cpp",
            "int main() { return 0; }\n",
        ),
    ],
)
def test_a_program_is_found(reply, language, code):
    assert code_in(reply, language) == code


@pytest.mark.parametrize(
    "reply",
    [
        "    return same(a) + b\n",
        "    return same(a) + b\n\nprint(add(1))\ndef cut_off(",
        "```python\n    return same(a) + b\n```",
        "```python\ndef add(a: List, b):\n    return same(a) + b\n```",
    ],
)
def test_a_prompt_that_is_code_is_continued(reply):
    prompt = 'from typing import List\n\ndef same(x):\n    return x\n\ndef add(a, b):\n    """Adds."""\n'
    assert run(continued(prompt, reply, "add"))["add"](1, 2) == 3
    assert continued("Write add.", reply, "add") is None


def test_no_reply_makes_the_reading_fail():
    """That would mask the sample."""
    pieces = [piece for reply in LAYOUTS for piece in re.split(r"(`+|\n)", reply)] + ["\0", "\ud800", "(" * 300, "\r"]
    choices = random.Random(0).choices
    for _ in range(1000):
        reply = "".join(choices(pieces, k=25))
        assert isinstance(code_in(reply, wanted={"add"}) + code_in(reply) + code_in(reply, "c"), str)
        assert isinstance(continued("def add(a, b):\n    'Adds.'", reply, "add"), str)
