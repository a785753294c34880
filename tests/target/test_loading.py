import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.errors import ChipError, Error
from compiler.target import CHIPS, load_chip, preset_names
from compiler.target.values import keys_of, values_of

MIB = 2**20
PLATFORM = """\
# A made-up chip, with the keys of a platform file.
[version]
SoC_version=Ascend910B9
Short_SoC_version=Ascend910B
NpuArch=2201

[SoCInfo]
ai_core_cnt=12
cube_core_cnt=12
vector_core_cnt=24
ai_cpu_cnt=2
memory_type=
memory_size=17179869184
l2_size=50331648

[AICoreSpec]
cube_freq=2000
l0_a_size=32768
l0_b_size=65536
l0_c_size=131072
l1_size=262144
ub_size=131072

[AICoreMemoryRates]
ddr_rate=100
l1_to_l0_a_rate=512

[AICoreintrinsicDtypeMap]
Intrinsic_mmad|f16f16,f32f16
"""


def written(tmp_path, text, name="chip.toml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize("spelling", ["Ascend910B3", "910b3", "ASCEND910B3", " Ascend 910B3", "ascend-910b3"])
def test_a_name_may_be_spelt_loosely(spelling):
    assert load_chip(spelling).name == "Ascend910B3"


def test_every_preset_is_found_by_its_own_name():
    assert [load_chip(name).name for name in preset_names()] == preset_names()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("910B", "ambiguous.*Ascend910B-gen1.*Ascend910B2"),
        ("Ascend910_93", "ambiguous.*Ascend910_9381"),
        ("310p33", "Did you mean 'Ascend310P3'"),
        ("", "no chip"),
        ("missing.toml", "no file"),
    ],
)
def test_a_wrong_name_says_what_to_type(name, message):
    with pytest.raises(Error, match=message):
        load_chip(name)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("l2.size_bytes", "96MiB", 96 * MIB),
        ("l2.size_bytes", "1.5 mb", 1572864),
        ("l2.size_bytes", "1e8", 100_000_000),
        ("l2.size_bytes", "0.5x", 96 * MIB),
        ("core.ub_bytes", "256K", 262144),
        ("dram.bandwidth_gb_s", "3.2TB/s", 3200),
        ("clock_mhz", "2GHz", 2000),
        ("cores.cube", 32.0, 32),
        ("features.ub_fusion", "Off", False),
    ],
)
def test_values_take_units(key, text, value):
    chip = load_chip("910B2", {key.upper(): text})
    assert values_of(chip)[key] == value
    assert chip.overridden == (key,)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("dram.bandwith_gb_s", "1", "Did you mean 'dram.bandwidth_gb_s'"),
        ("l2.size", "1", "Did you mean 'l2.size_bytes'"),
        ("bandwidth_gb_s", "1", "l2.bandwidth_gb_s, dram.bandwidth_gb_s"),
        ("cores.cube", "0", "at least 1"),
        ("cores.cube", "2.5", "whole number"),
        ("cores.cube", True, "cannot be"),
        ("cores.vector", "0", "needs at least one vector core"),
        ("clock_mhz", "nan", "cannot be"),
        ("clock_mhz", "1e999", "cannot be"),
        ("l2.size_bytes", "96GHz", "96MiB"),
        ("cores.split", "maybe", "true or false"),
    ],
)
def test_a_bad_override_is_explained(key, text, message):
    with pytest.raises(ChipError, match=message):
        load_chip("910B2", {key: text})


def test_usable_memory_follows_the_size():
    before = load_chip().dram
    assert load_chip(overrides={"dram.size_bytes": "2x"}).dram.usable_bytes == 2 * before.usable_bytes
    assert load_chip(overrides={"dram.usable_bytes": "2x"}).dram.size_bytes == 2 * before.size_bytes
    assert load_chip(overrides={"dram.usable_bytes": "1GiB"}).dram.size_bytes == before.size_bytes
    with pytest.raises(ChipError, match="larger than"):
        load_chip(overrides={"dram.size_bytes": "1GiB", "dram.usable_bytes": "2GiB"})


def test_only_values_that_differ_count_as_overridden():
    assert load_chip("910B2", {"cores.cube": 24}) == load_chip("910B2")
    twice = load_chip(load_chip("910B2", {"cores.cube": 8}), {"clock_mhz": 900})
    assert set(twice.overridden) == {"cores.cube", "clock_mhz"}


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from(sorted(keys_of())), st.text("0123456789.-exMiB% ", max_size=8) | st.floats() | st.integers())
def test_any_override_is_applied_or_refused(key, value):
    try:
        chip = load_chip("310P3", {key: value})
    except ChipError as error:
        assert key.rpartition(".")[2] in str(error) or "valid" in str(error)
    else:
        assert set(chip.overridden) <= {key, "dram.size_bytes", "dram.usable_bytes"}


@pytest.mark.parametrize("name", ["910B4", "310B1", "950PR"])
def test_a_saved_chip_loads_as_it_was(tmp_path, name):
    chip = load_chip(name, {"dram.bandwidth_gb_s": 1234.5})
    CHIPS.save(chip, tmp_path / "mine.toml", "Two\nlines", {"clock_mhz": "as\nrated = 1"})
    assert load_chip(tmp_path / "mine.toml") == chip
    assert "# as rated = 1" in (tmp_path / "mine.toml").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_change_a_preset(tmp_path, encoding):
    text = 'base = "910b2"\r\nname = "Big L2"\r\n[l2]\r\nsize_bytes = "384MiB"\r\n'
    chip = load_chip(written(tmp_path, text, encoding=encoding), {"cores.aicpu": 2})
    assert (chip.name, chip.l2.size_bytes, chip.cores.cube) == ("Big L2", 384 * MIB, 24)
    assert set(chip.overridden) == {"l2.size_bytes", "cores.aicpu"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('format_version = 3\nbase = "910B2"', "version 3"),
        ('base = "910B2"\n[l2]\nsize_byte = 1', "chip.toml.*Did you mean 'l2.size_bytes'"),
        ("clock_mhz = 1000", "missing.*base ="),
        ("clock_mhz 1000", "not valid TOML"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(Error, match=message):
        load_chip(written(tmp_path, text))


def test_a_platform_file_gives_sizes_and_the_nearest_preset_the_rest(tmp_path):
    chip = load_chip(written(tmp_path, PLATFORM.replace("\n", "\r\n"), "Mine.INI", "utf-8-sig"))
    assert (chip.name, chip.architecture, chip.clock_mhz) == ("Ascend910B9", 2201, 2000)
    assert (chip.cores.cube, chip.cores.vector, chip.cores.aicpu) == (12, 24, 2)
    assert (chip.core.l0a_bytes, chip.core.l1_bytes, chip.core.ub_bytes) == (32768, 262144, 131072)
    assert (chip.l2.size_bytes, chip.dram.size_bytes) == (48 * MIB, 2**34)
    assert chip.dram.bandwidth_gb_s == 12 * 2.0 * 100
    assert chip.core.l0a_bytes_per_cycle == 256
    assert "cores.cube" in chip.overridden


def test_an_old_platform_file_needs_no_architecture_or_memory(tmp_path):
    text = "[version]\nSoC_version=Ascend910B\n[SoCInfo]\nai_core_cnt=30\nvector_core_cnt=0\nmemory_size=\n"
    chip = load_chip(written(tmp_path, text + "ai_cpu_cnt=6\n[AICoreSpec]\ncube_freq=900\n", "old.ini"))
    assert (chip.architecture, chip.cores.split, chip.overridden) == (1001, False, ())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("NpuArch=2201", "NpuArch=77", "NpuArch is 77"),
        ("[SoCInfo]", "[Other]", "no ai_core_cnt"),
        ("=2000", "=fast", "fast"),
    ],
)
def test_a_bad_platform_file_is_explained(tmp_path, old, new, message):
    with pytest.raises(ChipError, match=message):
        load_chip(written(tmp_path, PLATFORM.replace(old, new), "bad.ini"))


@pytest.mark.parametrize(
    ("family", "architecture", "cores", "gib", "rate", "gb_s"),
    [
        ("Ascend910_93", 2201, 20, 32, 32, 800),
        ("Ascend910_93", 2201, 20, 64, 32, 1600),
        ("Ascend910B", 2201, 20, 32, 32, 800),
        ("Ascend950", 3510, 28, 112, 27, 28 * 1.5 * 27),
        ("Ascend950", 3510, 32, 144, 80, 32 * 1.5 * 80),
    ],
)
def test_a_new_bin_keeps_its_family_and_gets_its_own_bandwidth(tmp_path, family, architecture, cores, gib, rate, gb_s):
    text = (
        f"[version]\nSoC_version={family}_new\nShort_SoC_version={family}\nNpuArch={architecture}\n"
        f"[SoCInfo]\nai_core_cnt={cores}\nvector_core_cnt={2 * cores}\nmemory_size={gib << 30}\n"
        f"[AICoreSpec]\ncube_freq=1500\n[AICoreMemoryRates]\nddr_rate={rate}\n"
    )
    chip = load_chip(written(tmp_path, text, "new.ini"))
    assert (chip.family, chip.dram.bandwidth_gb_s) == (family, pytest.approx(gb_s))
