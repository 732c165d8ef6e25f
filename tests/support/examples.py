"""Runs the snippets of one Markdown page, in order, in the current folder.

Python blocks share a namespace. A block with title="NAME" is written to that file, and one with env="NAME" runs in
that environment of scripts/setup. In a console block each `$` command is run, and must print what follows it.
"""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support.peers import python_with


def blocks(page):
    return re.findall(r'^```(\w+)(?: (\w+)="(.*)")?\n((?:.*\n)*?)```$', page.read_text(), re.MULTILINE)


def run_console(text):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for entry in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, expected = entry.partition("\n")
        result = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
        output = result.stdout + result.stderr
        assert output.strip() == expected.strip(), f"$ {command}\n{output}"


def run_page(page):
    module = sys.modules["page"] = types.ModuleType("page")  # Checkpoints pickle classes by their module's name.
    module.__file__ = str(page)
    for language, key, value, text in blocks(page):
        if key == "title":
            Path(value).write_text(text)
        elif key == "env":
            subprocess.run([python_with(value), "-c", text], check=True)
        elif language == "console":
            run_console(text)
        elif language == "python":
            exec(compile(text, page, "exec"), vars(module))


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
