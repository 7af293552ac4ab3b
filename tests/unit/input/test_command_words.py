"""Command lines, and the names of programs that are made from them."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.model.commands import format_command, program_of

WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)


@given(st.lists(WORDS, min_size=2))
def test_a_shell_would_read_the_same_words(words):
    assert shlex.split(format_command("".join(f"{w}\0" for w in words).encode())) == words


@given(st.sampled_from(["python3", "java", "nginx"]), st.binary())
def test_any_bytes_give_a_program_that_begins_with_its_name(comm, words):
    assert program_of(comm, format_command(words)).startswith(comm)


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("python3 -u /srv/worker.py --password hunter2", "python3 worker.py"),
        ("python3 -m celery worker", "python3 celery"),
        ("python3 -c pass secret.py", "python3"),
        ("java -cp lib.jar -Dkey=a.jar com.shop.Main", "java com.shop.Main"),
        ("java -Xmx1g -jar /opt/shop.jar", "java shop.jar"),
        ("node --require trace.js server.mjs", "node server.mjs"),
        ("vim notes.py", "vim"),
    ],
)
def test_an_interpreter_goes_by_its_script(command, program):
    assert program_of(command.split()[0], command) == program
