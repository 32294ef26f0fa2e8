"""Turns a GPU check's results into Markdown tables: python -m benchmarks.gpu_check.tables results [--docs]"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.gpu_check import ROOT
from benchmarks.measurements import cell, columns

PAGE = ROOT / "docs" / "benchmarks.md"
BEGIN, END = "<!-- GPU results -->\n", "<!-- end of GPU results -->\n"


def latest_results(folder):
    """Each item's last row. One that says it was skipped replaces no other."""
    latest = {}
    for line in (folder / "results.jsonl").read_text(encoding="utf-8").splitlines():
        result = json.loads(line)
        if result["outcome"] != "skipped" or result["name"] not in latest:
            latest[result["name"]] = result
    return list(latest.values())


def markdown(results):
    outcomes = [{key: result.get(key) for key in ("name", "outcome", "seconds", "device")} for result in results]
    versions = dict.fromkeys(
        f"{name} {version}" for result in results for name, version in result.get("versions", {}).items()
    )
    is_rehearsal = any(result["rehearsal"] for result in results)
    source = "a rehearsal on a CPU, whose figures mean nothing" if is_rehearsal else "the GPU check"
    parts = [f"From {source}, with {', '.join(versions)}.", _table(outcomes)]
    for result in results:
        if result["tables"]:
            parts.append(f"### {result['name']}")
        for title, rows in result["tables"].items():
            parts += [f"{title}:", _table(rows)]
    return "\n\n".join(parts) + "\n"


def write_into(page, text):
    content = page.read_text(encoding="utf-8")
    page.write_text(content[: content.index(BEGIN)] + BEGIN + text + "\n" + content[content.index(END) :], "utf-8")


def _table(rows):
    names = columns(rows)
    lines = [names, ["---"] * len(names), *([_one_line(cell(row.get(name))) for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _one_line(text):
    """Of a traceback, the last."""
    return text.strip().rpartition("\n")[2].replace("|", r"\|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--docs", action="store_true", help="put them into docs/benchmarks.md instead of printing them")
    options = parser.parse_args()
    results = latest_results(options.results)
    if not options.docs:
        print(markdown(results), end="")
    elif any(result["rehearsal"] for result in results):
        sys.exit("these results are from a rehearsal, so they do not belong in the docs")
    else:
        write_into(PAGE, markdown(results))


if __name__ == "__main__":
    main()
