"""The configuration file, its example, and the flags that override it."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import ROOT
from perfmapd import config, locations
from perfmapd.config import OPTIONS, Config
from perfmapd.errors import UsageError

EXAMPLE = ROOT / "config.example.toml"
KEYS = [option.key for option in OPTIONS]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "DEFAULT_FILE", tmp_path / "config.toml")
    return config.DEFAULT_FILE


def test_the_example_holds_the_defaults():
    usual = replace(Config(), state_dir=locations.STATE_DIR, socket=locations.SOCKET)
    assert config.load({}, [], EXAMPLE) == usual
    assert config.load({}, ["true"], EXAMPLE) == config.load({}, ["true"], None)


def test_the_example_explains_every_key():
    explained = re.findall(r"^# .+\n#?(\w+) = ", EXAMPLE.read_text(), re.MULTILINE)
    assert sorted(explained) == sorted(KEYS)


def test_each_line_that_the_example_comments_out_is_valid(file):
    lines = re.findall(r"^#(\w+ = .*)", EXAMPLE.read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        file.write_text(line)
        assert config.read_file(file).keys() == tomllib.loads(line).keys()


def test_a_flag_beats_the_file(file):
    file.write_text('period = 100000\nevent = ["cs"]\ncall-graph = "none"\ncgroup = "/a"')
    loaded = config.load(
        {"freq": "7", "event": ["a,b/c=1,d=2/", "a"], "pid": ["1,2", "3"]}, [], file
    )
    assert loaded == Config(pid=(1, 2, 3), event=("a", "b/c=1,d=2/"), freq=7, call_graph="none")


def test_data_is_a_switch_that_only_the_period_flag_implies(file):
    file.write_text("data_period = 4")
    assert not config.load({}, [], file).data
    assert config.load({"data_period": "2"}, [], file).data
    file.write_text("data = true")
    assert config.load({}, [], file).data
    assert not config.load({"data": False}, [], file).data
    file.write_text("data = 1")
    with pytest.raises(UsageError, match="true or false"):
        config.load({}, [], file)


def test_a_run_with_targets_never_takes_the_services_places(file):
    file.write_text('state_dir = "/srv/profile"\nsocket = "/srv/socket"\nfreq = 49')
    file.write_text(file.read_text() + '\nmetrics = 9464\nmax_age = "1d"')
    assert config.load({}, ["true"], None) == Config(command=("true",), freq=49)
    assert config.load({}, [], None).state_dir == Path("/srv/profile")
    assert config.load({}, ["true"], file).state_dir == Path("/srv/profile")


def test_limits_are_read_as_operators_write_them(file):
    file.write_text('max_age = "2 weeks"\nmax_size = "1.5 GB"\nmetrics = "localhost:9464"')
    expected = Config(max_age=14 * 86400 * 10**9, max_size=3 << 29, metrics=("127.0.0.1", 9464))
    assert config.load({}, [], file) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_is_read(file, encoding):
    file.write_bytes('# réglages\r\nfreq = 49\r\nevent = "cs"\r\n'.encode(encoding))
    assert config.load({}, [], file) == Config(freq=49, event=("cs",))


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_a_file_that_is_not_utf_8_is_refused_with_the_cure(file, encoding):
    file.write_bytes("# réglages\nfreq = 49\n".encode(encoding))
    with pytest.raises(UsageError, match=r"is not UTF-8 text.*\nSave it as UTF-8"):
        config.load({}, [], file)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("frequency = 99", "Did you mean freq?"),
        ("stat_dir = '/a'", "Did you mean state_dir?"),
        ("events = ['cs']", "Did you mean event?"),
        ("[perfmapd]\nfreq = 9", "top level"),
        ("freq = 0", "above 0"),
        ("freq = true", "as a string or a number"),
        ("freq = 9\nperiod = 9", "exclude each other"),
        ("call_graph = fp", "line 1"),
        ("call_graph = 'lbr'", "fp, none"),
        ("call_graph = 'dwarf,16384'", "--stack-size"),
        ("stack_size = '1M'", "1K to 64K"),
        ("duration = 'soon'", "such as 30s"),
        ("ring_size = '100K'", "power of two"),
        ("max_size = 500", "8M or more"),
        ("max_age = 7", "with its unit"),
        ("metrics = true", "as a string or a number"),
        ("metrics = '0.0.0.0:9464'", "loopback"),
        ("state_dir = 'a'\nstate-dir = 'b'", "twice"),
    ],
)
def test_a_mistake_in_the_file_is_named(file, text, phrase):
    file.write_text(text)
    with pytest.raises(UsageError, match=re.escape(phrase)) as caught:
        config.load({}, [], file)
    assert str(file) in str(caught.value)


@given(st.dictionaries(st.sampled_from(KEYS), st.text("019.,/~ksmauto-\0", max_size=8), max_size=3))
def test_any_flags_are_understood_or_refused_with_a_cure(flags):
    try:
        assert isinstance(config.load(flags, [], EXAMPLE), Config)
    except UsageError as error:
        assert "\n" in str(error)  # noqa: PT017
