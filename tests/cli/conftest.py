import json

import pytest

from megasamplers.cli import main


@pytest.fixture
def ask(capsys):
    """Runs a command in this process. `ask.warnings` is then what it wrote to stderr."""

    def run(*arguments, code=0, text=False):
        capsys.readouterr()
        assert main([*map(str, arguments), *([] if text or code == 2 else ["--json"])]) == code, capsys.readouterr().err
        output = capsys.readouterr()
        run.warnings = output.err
        return output.err if code == 2 else output.out if text else json.loads(output.out)

    return run
