"""A user's own recipe, as they save it and as they mistype it."""

import pytest
from running import ROOT

from vllm_conformance import cli
from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.catalogue import find_model
from vllm_conformance.models.recipes import Recipe

STORED = (ROOT / "tests" / "stored" / "recipe-format-1.toml").read_text()


def read(tmp_path, text, name="mine.toml"):
    (tmp_path / name).write_bytes(text.encode())
    return find_model(str(tmp_path / name))


@pytest.mark.parametrize(
    "text",
    [STORED, "\ufeff" + STORED.replace("\n", "\r\n\r\n"), STORED.replace('model_type = "m', 'Model_Type = "M')],
    ids=["as stored", "from Windows", "other letter case"],
)
def test_format_1_opens_whole(tmp_path, text):
    model = read(tmp_path, text)
    assert (model.name, model.lacks) == ("mine", ("lora",))
    assert model.recipe == Recipe(
        "mistral",
        {"sliding_window": 200},
        covers="a window wider than a block",
        engine={"enable_prefix_caching": False},
        sensitive_to={"sliding_window": 201},
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("config", "conifg", "unknown field 'conifg'"),
        ("format = 1", "format = 2", "upgrade the suite"),
        ('["lora"]', '"lora"', "lacks must be of type list"),
        ('model_type = "mistral"', "", "'model_type' is missing"),
        ('"mistral"', "mistral", "line 2"),
    ],
)
def test_a_mistake_is_refused_with_the_file_and_the_cause(tmp_path, old, new, cause):
    with pytest.raises(UsageError, match=f"mine.toml: .*{cause}"):
        read(tmp_path, STORED.replace(old, new))


def test_a_built_in_name_does_not_lend_its_known_failures(tmp_path):
    assert read(tmp_path, STORED, "llama.toml").name == "own-llama"


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("model.safetensors", "", "give --model the folder"),
        ("deep.toml", 'model_type = "llama"\n[config]\nx = ' + "[" * 200 + "]" * 200, "nested more deeply"),
        ("deeper.toml", "x = " + "[" * 5000 + "]" * 5000, "nested more deeply"),
        ("huge.toml", "#" * (5 << 20), "larger than the limit"),
    ],
    ids=["weights", "deep", "deeper", "huge"],
)
def test_a_file_that_is_no_recipe_gets_one_line(tmp_path, capsys, name, text, advice):
    (tmp_path / name).write_text(text)
    assert cli.main(["list", f"--model={tmp_path / name}"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert advice in line
