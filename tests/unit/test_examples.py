"""Each example can be copied alone, since it needs nothing of Byways but its public names."""

import ast
from pathlib import Path

import pytest

import byways
from byways import transformer
from byways.cluster.chips import CHIPS
from byways.examples import inference

ROOT = Path(__file__).parents[2]
PUBLIC = {
    "byways",
    "byways.transformer",
    *(f"byways.{name}" for name in byways.__all__),
    *(f"byways.transformer.{name}" for name in transformer.__all__),
}
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


def private_names(source):
    """What `source` uses of Byways or of the other examples, beyond the public names."""
    used = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                used |= {alias.name for alias in names}
            case ast.ImportFrom(module=module, names=names, level=level):
                used |= {f"{'.' * level}{module or ''}.{alias.name}" for alias in names}
            case ast.Attribute(value=ast.Name(id="byways"), attr=name):
                used.add(f"byways.{name}")
            case ast.Attribute(value=ast.Name(id="transformer"), attr=name):
                used.add(f"byways.transformer.{name}")
    ours = {"", "byways", *(path.stem for path in EXAMPLES)}
    return {name for name in used if name.split(".")[0] in ours} - PUBLIC


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_uses_only_public_names(path):
    assert private_names(path.read_text()) == set()


@pytest.mark.parametrize(
    "source",
    [
        "import byways.programs.models",
        "from byways import _api",
        "from byways.examples.train import fleet_mesh",
        "from . import train",
        "from train import fleet_mesh",
        "byways.cluster.chips",
        "transformer.layer",
    ],
)
def test_a_private_name_is_noticed(source):
    assert private_names(source)


def test_every_public_name_of_the_transformer_is_documented():
    manual = (ROOT / "docs/workloads.md").read_text()
    assert [name for name in transformer.__all__ if f"`{name}" not in manual] == []


def test_the_serving_example_charges_each_chips_price():
    prices = {chip.device_kind: chip.usd_per_hour / chip.devices for chip in CHIPS.values()}
    assert prices == inference.USD_PER_DEVICE_HOUR
