import inspect
import json
import shlex
import shutil
import subprocess
import sys

import pytest

import npusim
from compiler.declared import Use
from npusim.options.settings import RUN_KEYWORDS, Settings, options_for


def test_the_typed_signatures_name_every_option():
    compiling, simulating = (set(inspect.signature(own).parameters) for own in (npusim.compile, npusim.simulate))
    assert compiling - {"model", "unknown"} == {option.name for option in options_for(Use.COMPILE)}
    assert simulating - {"plan", "unknown", "input_shapes"} == set(RUN_KEYWORDS) - {"run_shapes"}


def test_a_new_option_is_one_field_and_its_use(repository, environment, tmp_path):
    """In a copy of the source, an option names a file, and the compiler warns of what that file holds."""
    source = tmp_path / "source"
    for package in ("npusim", "compiler", "workloads"):
        shutil.copytree(repository / package, source / package)
    edits = {
        "options.py": (
            "    gears: Annotated[",
            '    motto: Annotated[str | None, Flag("Mine.", reads_file=True)] = None\n',
        ),
        "driver.py": ("        self._model = ", "        self._log.warnings.append(Path(options.motto).read_text())\n"),
    }
    for name, (before, line) in edits.items():
        file = source / "compiler" / name
        file.write_text(file.read_text().replace(before, line + before, 1))
    (tmp_path / "team").mkdir()
    (tmp_path / "team" / "suite.toml").write_text('[[workload]]\nmodel = "softmax"\noptions = { motto = "a.txt" }')
    for name, text in {"team/a.txt": "beside the suite", "a.txt": "first", "b.txt": "second"}.items():
        (tmp_path / name).write_text(text)

    def printed(command):
        arguments = [sys.executable, "-m", "npusim", *shlex.split(command), "--json"]
        ended = subprocess.run(
            arguments, cwd=tmp_path, env=environment | {"PYTHONPATH": str(source)}, capture_output=True
        )
        return json.loads(ended.stdout)

    def warnings_of_points(command):
        return [row["warnings"] for row in printed(f"{command} --workers 0")["results"]]

    assert printed("run softmax --motto a.txt")["warnings"] == ["first"]
    assert printed("compile softmax --motto a.txt")["warnings"] == ["first"]
    assert warnings_of_points("suite team/suite.toml") == [["beside the suite"]]
    assert warnings_of_points("sweep softmax --vary motto=a.txt,b.txt") == [["first"], ["second"]]
    load = "--param layers=1 --num-prompts 1 --random-input-len 8 --random-output-len 2"
    assert printed(f"serve qwen3_0_6b {load} --motto b.txt --out served")["warnings"] == ["second"]
    assert "--motto b.txt" in printed("serve served --step 0")["command"]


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
