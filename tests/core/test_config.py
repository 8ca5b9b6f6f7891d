import math

import pytest

from corral.core.configuration.config import Config
from corral.core.configuration.settings import parse_duration
from corral.core.errors import InvalidSetting

FILE = """
port = 1000
ctx = "8k"
slots = 2

[models."Owner/Model"]
slots = 3
"""


def config(home, content, flags=None, **environ):
    (home / "config.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return Config(home, flags, environ)


def test_flag_then_variable_then_file(tmp_path):
    assert config(tmp_path, "").settings.port == 11434
    assert config(tmp_path, FILE).settings.port == 1000
    assert config(tmp_path, FILE, {"port": None}, CORRAL_PORT="2000").settings.port == 2000
    assert config(tmp_path, FILE, {"port": 3000}, CORRAL_PORT="2000").settings.port == 3000
    assert config(tmp_path, FILE, CORRAL_PORT="tcp://corral:80").settings.port == 1000


def test_a_models_table_outranks_the_shared_values(tmp_path):
    assert config(tmp_path, FILE).for_model("other").slots == 2
    assert config(tmp_path, FILE).for_model("owner/model").slots == 3
    assert config(tmp_path, FILE, CORRAL_SLOTS="4").for_model("owner/model").slots == 4
    assert config(tmp_path, FILE, CORRAL_SLOTS="4").for_model("x", {"slots": 5}).slots == 5


def test_a_changed_file_is_read_again(tmp_path):
    running = config(tmp_path, FILE)
    (tmp_path / "config.toml").write_text("slots = 7")
    assert running.for_model("x").slots == 7


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n\r\n").encode(),
        FILE.upper().encode(),
    ],
)
def test_the_file_as_people_save_it(tmp_path, saved):
    settings = config(tmp_path, saved).for_model("owner/model")
    assert (settings.ctx, settings.slots) == (8192, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port = 1\nctx = = 2", "line 2"),
        ("\n\nslotz = 2", "line 3: slotz is not supported. Did you mean slots"),
        ('slots = 1\n[models."a"]\nslots = 0', "line 3: slots should be greater"),
        ('[models."a"]\nport = 1', "line 2: port holds for all models"),
        ("ctx = 64\nCTX = 32", "line 2: ctx is set twice"),
        ("[models]\nctx = 2", "a table of its own"),
        ("version = 2", "reads version 1"),
        (b"# ok\n# caf\xe9", "line 2 is not UTF-8"),
    ],
)
def test_a_broken_file_gives_its_line(tmp_path, content, message):
    with pytest.raises(InvalidSetting, match=rf"config\.toml.*{message}"):
        config(tmp_path, content)


def test_a_bad_variable_is_named(tmp_path):
    with pytest.raises(InvalidSetting, match="CORRAL_NATIVE"):
        config(tmp_path, "", CORRAL_NATIVE="perhaps")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), ("1h30m", 5400), ("250ms", 0.25), ("0", 0), (-1, math.inf), ("-1m", math.inf)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds
