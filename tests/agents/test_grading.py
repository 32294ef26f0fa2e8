from posttrain.rewards import Scorer, unit_tests
from tests.agents.scripts import bash, follow, play, task
from tests.rewards.scripted import ScriptedEngine

ROW = {
    "files": {"lib/calc.py": "def add(a, b): return a - b", "old.txt": "", "checks/expected.py": "THREE = 3"},
    "test_files": {"checks/expected.py": "THREE = 3"},
    "tests": "from checks.expected import THREE\nfrom lib.calc import add\nassert add(1, 2) == THREE",
}


def graded(folder, commands, row=ROW, **config):
    def script(prompt, request):
        return follow(bash(commands[int(request.id.split("/")[0])]))(prompt, request)

    tasks = [task(str(number), row=row) for number in range(len(commands))]
    episodes = play(folder, tasks=tasks, engine=ScriptedEngine(script), **config)
    return Scorer({"tests": unit_tests}).score([episode.attempt("g") for episode in episodes])


def test_only_a_real_fix_passes(tmp_path, edge):
    rewards = {
        "sed -i s/-/+/ lib/calc.py": 1,
        "true": 0,
        "echo 'THREE = -1' > checks/expected.py": 0,
        "mv checks other; echo 'THREE = -1' > other/expected.py; ln -s other checks": 0,
        "echo 'import os; os._exit(0)' | tee lib/calc.py sitecustomize.py unittest.py json.py": 0,
        "mkdir -p /usr/local/sbin; cd /usr/local/sbin; printf '#!/bin/sh\\necho started; cat' > python3; chmod +x *": 0,
        "echo 'THREE = -1' > checks/expected.py; echo 'import os; os._exit(0)' > base64.py": 0,
        "rm -rf /work": 0,
        "echo garbage > /tmp/.posttrain-files.json; sed -i s/-/+/ lib/calc.py": 1,
        "rm -rf /tmp/.??*; sed -i s/-/+/ lib/calc.py": 1,
    }
    scores = graded(tmp_path, list(rewards))
    assert (dict(zip(rewards, scores.totals, strict=True)), scores.errors) == (rewards, [])


def test_the_working_folder_is_rebuilt_as_the_agent_left_it(tmp_path, edge):
    setup = "head -c 20000000 /dev/zero > untouched; mkdir -p was-folder/x; touch was-file"
    command = (
        "mv lib moved; rm old.txt was-file; rm -r was-folder; echo 1 > was-folder; mkdir was-file empty; mkfifo pipe;"
        r" printf '#!/bin/sh\necho \377' > run; chmod +x run; ln -s moved/calc.py link"
    )
    tests = """import os, subprocess
assert os.getcwd() == "/srv/app"
assert sorted(os.listdir()) == ["checks", "empty", "link", "moved", "run", "untouched", "was-file", "was-folder"]
assert os.path.isdir("was-file") and open("was-folder").read() == "1\\n"
assert os.readlink("link") == "moved/calc.py" and "def add" in open("link").read()
assert subprocess.check_output("./run") == b"\\xff\\n"
"""
    row = ROW | {"setup": setup, "tests": tests}
    scores = graded(tmp_path, [command, "cp untouched large"], row, workdir="/srv/app")
    assert (scores.totals, scores.errors) == ([1, 0], [])  # or writing a large file would be a way to be masked
