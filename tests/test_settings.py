import inspect

import pytest

import npusim
from compiler.options import Options
from npusim.options.settings import Settings, names_of


def test_compile_names_every_option_as_a_keyword():
    assert set(names_of(Options)) <= set(inspect.signature(npusim.compile).parameters)


def test_settings_convert_text_and_remember_what_was_given():
    settings = Settings.of(tp="4", ep="true", cache="COLD", streams=2).changed(streams=None, dp=2)
    assert settings.keywords == {"tp": 4, "ep": True, "cache": "cold", "dp": 2}
    assert (settings.options.parallelism.chips, settings.options.streams) == (8, 1)


def test_overrides_of_the_system_survive_pinning_the_chip():
    settings = Settings.of(overrides={"cores.cube": 12, "system.hccl.vector": "true"}).pinned()
    assert settings.soc.cores.cube == 12 and settings.system(settings.chip()).hccl.vector


@pytest.mark.parametrize(("keywords", "message"), [({"tp": 0}, "tp must be"), ({"stream": 2}, "streams")])
def test_a_bad_keyword_is_named(keywords, message):
    with pytest.raises(npusim.OptionError, match=message):
        npusim.compile("gemm", **keywords)
