from pathlib import Path

import pytest

from posttrain.rewards import math


def read_pairs():
    pairs, gold = [], None
    for line in Path(__file__).with_name("math_pairs.txt").read_text().splitlines():
        if line.startswith(("+ ", "- ")):
            pairs.append((gold, line[2:], line[0] == "+"))
        elif line and not line.startswith("# "):
            gold = line
    return pairs


@pytest.mark.parametrize("is_right", [False, True], ids=["no false positive", "no false negative"])
def test_the_table(is_right):
    pairs = [(gold, answer) for gold, answer, label in read_pairs() if label == is_right]
    assert len(pairs) >= 200
    assert [(gold, answer) for gold, answer in pairs if math(rf"So $\boxed{{{answer}}}$.", gold) != is_right] == []


def test_every_right_answer_serves_as_a_gold_answer():
    assert [answer for _, answer, label in read_pairs() if label and not math(rf"\boxed{{{answer}}}", answer)] == []


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ("48 + 24 = 72\n#### 72", 1),
        ("####72\n", 1),
        ("#### 72 clips", 1),
        ("#### 72\n\nQuestion: How many", 1),
        ("Answer: 72", 1),
        ("**Answer:** $72", 1),
        ("**Final Answer**: **72** clips.", 1),
        ("**ANSWER: 72**", 1),
        ("### Final answer:\n\\[\n72\n\\]\nDone.", 1),
        ("Final Answer: The final answer is $72$. I hope it is correct.", 1),
        ("<think>Is it 71?</think>\n<answer>\n72\n</answer>", 1),
        ("I use <answer> tags: <answer>\\boxed{72}</answer>", 1),
        ("<answer>Answer: 72</answer>", 1),
        ("Answer: \\boxed{72}", 1),
        ("\\boxed{71} No.\nAnswer: 72", 1),
        ("\\boxed{72}\n\n#### Step 3: check\nIt holds.", 1),
        ("\\boxed{72}\n\n**Answer:** She sold 72 clips.", 1),
        ("\\boxed{72} No.\nAnswer: 71", 0),
        ("\\boxed{72} No.\nAnswer: She sold 71 clips.", 0),
        ("Answer: 72\nAnswer: 71", 0),
        ("#### 72\n\\boxed{71}", 0),
        ("Answer: 72 or 71", 0),
        ("Answer: not 72", 0),
        ("<answer>72</answer><answer>71</answer>", 0),
        ("<answer>72", 0),
        ("#### 72 ways to count\nOne is by hand.", 0),
        ("It is 72", 0),
        ("Answer:", 0),
        ("\\boxed{72}\n\nLet me verify this answer: 72 - 24 = 48.", 1),
        ("\\boxed{71} Wait. So the correct answer is: 72", 1),
        ("\\boxed{72}\n\n**Answer:** In 2 months she sold 72 clips.", 1),
        ("\\boxed{72}, which I put in \\boxed{} as asked.", 1),
        ("Wrong answer: 72", 0),
        ("$\\boxed{71}$ or $\\boxed{72}$", 0),
        ("\\boxed{70}, \\boxed{71}, \\text{ or } \\boxed{72}", 0),
        ("\\boxed{72}, or \\boxed{72}", 1),
        ("\\boxed{48 + 24} = \\boxed{72}", 1),
    ],
)
def test_marks_of_a_final_answer(completion, reward):
    assert math(completion, 72) == reward


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        (r"So $x = -\boxed{72}$.", "-72", "72"),
        (r"It is -\boxed{\frac{1}{2}}", "-0.5", "0.5"),
        (r"- \boxed{72}", "72", "-72"),
        (r"The total--\boxed{72}", "72", "-72"),
        (r"$100-\boxed{72}=28$", "72", "-72"),
    ],
)
def test_a_sign_in_front_of_the_box_counts(reply, right, wrong):
    assert (math(reply, right), math(reply, wrong)) == (1, 0)


@pytest.mark.parametrize("gold", ["1,-200", r"The roots are $\boxed{1}$ and $\boxed{-200}$."])
def test_boxes_side_by_side_are_one_list(gold):
    replies = [r"\(x = \boxed{-200}\) or \(x = \boxed{1}\)", r"\boxed{1, -200}", r"\boxed{-200}"]
    assert [math(reply, gold) for reply in replies] == [1, 1, 0]
