import pytest

import npusim
from compiler.errors import ChipError, FileError
from compiler.target import load_chip, preset_names
from compiler.target.systems import SYSTEMS, load_system, split_overrides, system_presets
from compiler.target.values import values_of
from compiler.timing.collectives import Collective, estimate_us

A2, A3 = load_chip("910B2"), load_chip("910_9382")


def test_each_chip_has_its_usual_system():
    usual = {name: load_system(None, load_chip(name)).name for name in preset_names()}
    assert [usual[f"Ascend{name}"] for name in ("910B4", "910_9382", "310P3", "950PR", "310B1")] == [
        "Atlas800A2",
        "CloudMatrix384",
        "Atlas300IDuo",
        "Atlas350",
        "PCIe",
    ]


def test_two_chips_of_a_mesh_get_a_seventh_of_what_eight_do():
    def gb_s(ranks, chip):
        nbytes = 2**30
        time_us = estimate_us(Collective("all_gather", tuple(range(ranks)), nbytes), load_system(None, chip), chip)
        return nbytes * (ranks - 1) / ranks / time_us

    assert gb_s(8, A2) / gb_s(2, A2) == pytest.approx(7, rel=0.03)
    assert gb_s(8, A3) / gb_s(2, A3) < 2


def test_values_are_overridden_as_people_spell_them():
    chip_values, system_values = split_overrides(
        {"l2.size_bytes": 1, "System.server.gb_s": "2x", "system": {"mesh": "no"}}
    )
    system = load_system("atlas-800 a2", A2, system_values | {"hccl.buffer_bytes": "1GiB", "network.efficiency": "50%"})
    assert chip_values == {"l2.size_bytes": 1}
    assert (system.server.gb_s, system.mesh, system.buffer_bytes, system.network.efficiency) == (56, False, 2**30, 0.5)
    assert set(system.overridden) == {"server.gb_s", "mesh", "hccl.buffer_bytes", "network.efficiency"}


@pytest.mark.parametrize("name", system_presets())
def test_a_saved_system_reads_back(name, tmp_path):
    SYSTEMS.save(system := load_system(name, A2), tmp_path / "system.toml")
    assert values_of(load_system(tmp_path / "system.toml", A2)) == values_of(system)


def test_a_file_may_start_from_a_preset(tmp_path):
    (tmp_path / "fast.toml").write_bytes(b'\xef\xbb\xbfBase = "a2"\r\n[Server]\r\nGB_S = "56GB/s"\r\n')
    system = load_system(tmp_path / "fast.toml", A2)
    assert (system.name, system.server.gb_s, system.mesh, system.overridden) == ("fast", 56, True, ("server.gb_s",))


def test_version_1_opens(repository):
    system = load_system(repository / "tests/formats/system_version_1/system.toml", A2)
    assert (system.name, system.server.usable_gb_s, system.network.latency_us, system.hccl.vector) == (
        "rack",
        45,
        10,
        True,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chips_per_server = 8", "missing.*base ="),
        ('base = "Atlas800A4"', "no system 'Atlas800A4'"),
        ('base = "a2"\nserver.gbs = 3', "no value 'server.gbs'.*server.gb_s"),
        ('base = "a2"\nserver.efficiency = 1.2', "at most 1"),
        ('base = "a2"\nchips_per_package = 3', "multiple of chips_per_package"),
        ('base = "a2"\nformat_version = 2', "Upgrade"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, message, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises((ChipError, FileError), match=f"bad.toml.*{message}"):
        load_system(tmp_path / "bad.toml", A2)


def test_each_system_exchanges_experts_as_its_engine_does():
    a2, a3, duo = (load_system(name, A2).expert_exchange for name in ("a2", "a3", "Atlas300IDuo"))
    small = [a2(8, 128, 8, True), a2(16, 256, 8, True), a2(16, 512, 8, True)]
    assert [*small, a2(16, 256, 8, False)] == ["all_gather", "dispatch", "all_gather", "all_gather"]
    assert [a3(4, 256, 8, True), a3(4, 256, 8, False), duo(8, 32, 8, True)] == ["dispatch", "all_to_all", "all_gather"]


def test_the_950dt_has_its_own_server():
    systems = [load_system(None, npusim.load_chip(soc)) for soc in ("950DT_9581", "950PR")]
    assert [(own.name, own.chips_per_server) for own in systems] == [("Atlas850", 8), ("Atlas350", 4)]


@pytest.mark.parametrize(("product", "member"), [("A2", "Ascend910B3"), ("a3", "Ascend910_9382")])
def test_a_generation_of_products_lists_its_chips(product, member):
    with pytest.raises(npusim.ChipError, match=f"Choose from: .*{member}"):
        npusim.load_chip(product)


def test_list_systems(cli):
    assert {item["name"]: item["server.gb_s"] for item in cli("list", "systems", "--json").json["systems"]}[
        "Atlas350"
    ] == 53
