"""Messages for tests, and strategies that make awkward ones."""

import json

from hypothesis import strategies as st

from posttrain.chat import CONTROLS, EFFORTS

SPELLINGS = [str(each) for each in CONTROLS]
BEGIN, END, USER, ASSISTANT, REMINDER, THINK, END_THINK, DSML = SPELLINGS[:8]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, reasoning=None, calls=(), **more):
    tool_calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    optional = {"reasoning_content": reasoning, "tool_calls": tool_calls}
    return {"role": "assistant", "content": content, **{key: each for key, each in optional.items() if each}, **more}


def result(content, call=0):
    return {"role": "tool", "content": content, "tool_call_id": f"call_{call}"}


def as_parsed(message, effort="high"):
    """What the parser should give for a message of `assistant`."""
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", [])
    ]
    reasoning = "" if effort == "none" else message.get("reasoning_content", "")
    return {"role": "assistant", "content": message["content"], "reasoning_content": reasoning, "tool_calls": calls}


def trained_spans(sequences):
    """For each run of trained tokens: all the ids before it, and its own."""
    spans = []
    for ids, mask in sequences:
        edges = [at for at, pair in enumerate(zip([False, *mask], [*mask, False], strict=True)) if pair[0] != pair[1]]
        assert len(ids) == len(mask)
        spans += [(ids[:start], ids[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    return spans


NEAR_MISSES = [
    *["<", "</", ">", "\n", "\n\n", "\n\n<", '"', "\\", " ", "a", "the", "é", "汉", "🙂", "{}", "1"],
    *[
        "parameter>",
        'string="true">',
        "tool_calls>",
        "</tool_result>",
        "</think",
        "<thin",
        DSML[:-1] + "x",
        END[:-1] + "x",
    ],
]


def texts(fragments):
    return st.lists(st.sampled_from(fragments), max_size=5).map("".join)


plain = texts(NEAR_MISSES).filter(lambda text: not any(each in text for each in SPELLINGS))
spelling = texts(NEAR_MISSES + SPELLINGS + ["<|im_end|>"])
efforts = st.sampled_from(EFFORTS)


def replies(text):
    names = text.map(lambda each: each.replace('"', "'").replace("\n", " "))
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
    values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(text, scalars, max_size=2)
    calls = st.tuples(names.map("f{}".format), st.dictionaries(names, values, max_size=3))
    return st.builds(assistant, text, text, st.lists(calls, max_size=2))


def conversations(text):
    """Any roles in any order, up to a last reply."""
    others = st.builds(
        lambda role, content: {"role": role, "content": content},
        st.sampled_from(["system", "developer", "latest_reminder"]),
        text,
    )
    with_tools = st.builds(lambda content: {"role": "developer", "content": content, "tools": TOOLS}, text)
    untrained = replies(text).map(lambda each: each | {"weight": 0})
    asking = st.builds(user, text, task=st.sampled_from(["action", "query", "read_url"]), url=st.just("http://a"))
    turn = st.one_of(
        st.builds(user, text),
        replies(text),
        st.builds(result, text, st.integers(0, 1)),
        others,
        untrained,
        asking,
        with_tools,
        st.builds(user, text),
    )
    return st.builds(
        lambda first, turns, last: [first, *turns, last],
        st.builds(user, text) | others,
        st.lists(turn, max_size=7),
        replies(text),
    )
