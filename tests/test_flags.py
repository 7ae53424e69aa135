import os
import threading
from pathlib import Path

import numpy as np
import pytest

from texelrt import OptionError, flags


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TEXELRT_")]:
        monkeypatch.delenv(name)


def test_a_keyword_beats_a_block_which_beats_the_environment(monkeypatch):
    assert flags.resolve().max_texture_size is None
    monkeypatch.setenv("TEXELRT_MAX_TEXTURE_SIZE", "64")
    with flags.override(max_texture_size=32):
        with flags.override(pack=False):
            assert (flags.resolve().max_texture_size, flags.resolve().pack) == (32, False)
        assert flags.resolve(max_texture_size=16).max_texture_size == 16
    assert (flags.resolve().max_texture_size, flags.resolve().pack) == (64, True)


def test_a_block_ends_with_an_error_and_is_not_seen_by_other_threads():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(flags.resolve().pack))
    with pytest.raises(KeyError), flags.override(pack=False):
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [True] and flags.resolve().pack


@pytest.mark.parametrize(
    "name, given, value",
    [
        ("pack", " False", False),
        ("pack", 0, False),
        ("disable", "F16, ,int64", frozenset({"f16", "int64"})),
        ("disable", ["subgroups"], frozenset({"subgroups"})),
        ("print_shader", " Conv,,POOL ", "conv,pool"),
        ("cache_dir", "", ""),
        ("cache_dir", Path("é x"), "é x"),
        ("max_texture_size", np.int64(8), 8),
        ("max_texture_size", "none", None),
        ("storage", "Texture", "texture"),
    ],
)
def test_values_are_typed_and_survive_a_round_trip(name, given, value):
    resolved = flags.resolve(**{name: given})
    assert getattr(resolved, name) == value
    assert {resolved} == {flags.resolve(**vars(resolved))}


@pytest.mark.parametrize(
    "keywords, cure",
    [
        ({"print_shaders": "all"}, "did you mean 'print_shader'"),
        ({"storage": "textur"}, "did you mean 'texture'"),
        ({"storage": "x"}, "auto, buffer, texture"),
        ({"disable": "f16,subgroup"}, "did you mean 'subgroups'"),
        ({"pack": "flase"}, "did you mean 'false'"),
        ({"max_texture_size": 0}, "whole number"),
        ({"max_texture_size": 2.5}, "whole number"),
        ({"max_texture_size": True}, "whole number"),
        ({"print_shader": True}, "words"),
        ({"cache_dir": 3}, "folder"),
    ],
)
def test_a_wrong_name_or_value_comes_with_the_cure(keywords, cure):
    with pytest.raises(OptionError, match=cure):
        flags.resolve(**keywords)
    with pytest.raises(OptionError, match=cure), flags.override(**keywords):
        pass


@pytest.mark.parametrize(
    "name, value, cure",
    [("TEXELRT_PRINTSHADER", "all", "PRINT_SHADER"), ("TEXELRT_PACK", "2", "true, false")],
)
def test_a_wrong_variable_is_named(monkeypatch, name, value, cure):
    monkeypatch.setenv(name, value)
    with pytest.raises(OptionError, match=f"{name}.*{cure}"):
        flags.resolve()
