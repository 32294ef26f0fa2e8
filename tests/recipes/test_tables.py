import pytest

from tests.rows.support import prompt_rows


@pytest.mark.parametrize("depth", [150, 900, 100_000])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", '{"prompt": "a"}\n{"prompt": "b", "extra": NEST}\n'),
        ("rows.json", '\n{"prompt": "b",\n"extra": NEST}\n'),
        ("rows.csv", "prompt,tools\nb,NEST\n"),
        ("rows.csv", "prompt\nNEST\n"),
    ],
)
def test_deeply_nested_json_gives_one_line(tmp_path, name, text, depth):
    (tmp_path / name).write_text(text.replace("NEST", "[" * depth + "]" * depth))
    with pytest.raises(ValueError, match=rf"^\S+{name}, line 2: lists and objects are nested too deeply[^\n]*$"):
        prompt_rows(tmp_path / name)


def test_unclosed_brackets_are_text():
    assert prompt_rows([{"prompt": "[" * 5000}])[0].prompt == "[" * 5000
