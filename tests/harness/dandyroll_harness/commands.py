"""The `dandyroll` command in this process, which spares a test the start of Python."""

from click.testing import CliRunner

from dandyroll_gateway.cli import main


def invoke(*arguments, check=True):
    """Return click's result, with `stdout`, `stderr` and `exit_code`."""
    result = CliRunner().invoke(main, list(map(str, arguments)), prog_name="dandyroll")
    assert not check or result.exit_code == 0, result.output
    return result
