import json

import pytest
from click.testing import CliRunner

from tridnn.cli import main


@pytest.fixture
def cli():
    """Runs `tridnn ARGUMENTS` in this process. With --json, the result has its objects in `.rows`."""

    def run(*arguments, stdin=None, status=0):
        result = CliRunner().invoke(main, [*map(str, arguments)], stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        if "--json" in arguments:
            result.rows = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return run
