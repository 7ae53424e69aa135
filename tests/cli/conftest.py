from types import SimpleNamespace

import pytest

from texelrt.cli import main


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def call(*arguments):
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=end.value.code, out=out, err=err)

    return call
