import subprocess
import sys

import pytest

from octavo import __version__
from octavo.cli.terminal import say, show
from octavo.training.model import SIZES


def test_version_is_the_package_s(octavo):
    assert octavo("--version").stdout == f"octavo {__version__}\n"


def test_no_arguments_list_the_commands(octavo):
    outcome = octavo("")
    assert outcome.status == 0
    assert "train" in outcome.stdout


def test_help_names_every_model_size(octavo):
    assert ", ".join(SIZES) in " ".join(octavo("train --help").stdout.split())


def test_help_and_version_import_neither_torch_nor_numpy():
    script = """
import sys
from octavo.cli.app import app, main
commands = [[command.callback.__name__, "--help"] for command in app.registered_commands]
assert not any(main(line) for line in [["--help"], ["--version"], *commands])
assert not {"torch", "numpy"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--recipe" in done.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "No such command 'trian'"),
        ("train --stepz 3", "--stepz"),
        ("train --steps many", "--steps"),
        ("train --steps", "--steps"),
        ("train my.txt", "Unexpected argument 'my.txt'"),
        ("train --data a b --data c", "Unexpected argument 'b'"),
    ],
)
def test_a_bad_command_line_is_one_line(octavo, line, message):
    assert message in octavo(line).refusal


def test_text_is_never_markup_or_a_terminal_code(capsys):
    show("[red]:smile:[/oops]\x1b[2J\x9b\r\n\té")
    say("two\nlines \udcff")
    assert capsys.readouterr() == ("[red]:smile:[/oops]\\x1b[2J\\x9b\\r\n\té\n", "two\\nlines \\udcff\n")
