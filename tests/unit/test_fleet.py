import numpy as np
import pytest

from byways.cluster.config.loader import Setting, load_config
from byways.cluster.config.schema import Config
from byways.cluster.errors import ConfigError
from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet

SLICES = {  # topology, hosts, JAX devices, device kind
    "v4-128": ("4x4x4", 16, 64, "TPU v4"),
    "v5e-1": ("1x1", 1, 1, "TPU v5 lite"),
    "v5e-8": ("2x4", 1, 8, "TPU v5 lite"),
    "v5litepod-128": ("8x16", 32, 128, "TPU v5 lite"),
    "v5p-8": ("2x2x1", 1, 4, "TPU v5"),
    "v5p-64": ("2x4x4", 8, 32, "TPU v5"),
    "v5p-384": ("4x4x12", 48, 192, "TPU v5"),
    "v5p-512": ("4x8x8", 64, 256, "TPU v5"),
    "v5p-2048": ("8x8x16", 256, 1024, "TPU v5"),
    "v5p-12288": ("16x16x24", 1536, 6144, "TPU v5"),
    "v6e-256": ("16x16", 64, 256, "TPU v6 lite"),
    "v6e:4x8": ("4x8", 8, 32, "TPU v6 lite"),
    "tpu7x-2": ("1x1x1", 1, 2, "TPU7x"),
    "tpu7x-4x4x4": ("4x4x4", 16, 128, "TPU7x"),
    "tpu7x-18432": ("16x24x24", 2304, 18432, "TPU7x"),
}


@pytest.mark.parametrize("name", SLICES)
def test_slices(name):
    shape = parse_slice(name)
    assert (shape.topology_text, shape.hosts, shape.devices, shape.chip.device_kind) == SLICES[name]
    coords = Fleet(shape, 1).coords_of(np.arange(shape.devices))
    assert len(np.unique(coords, axis=0)) == shape.chips
    assert tuple(coords.max(axis=0) + 1) == shape.sides


def test_the_commented_file_holds_the_defaults(request):
    assert load_config(request.config.rootpath / "ray_config.yaml") == Config()


def test_options_beat_the_file_which_beats_a_demo(tmp_path):
    (tmp_path / "c.yaml").write_text("fleet: {tpu: v6e-4, slices: 2}")
    demo = [Setting("fleet.tpu", "v4-8", "demo"), Setting("seed", 5, "demo")]
    config = load_config(tmp_path / "c.yaml", [Setting("fleet.slices", "4", "--slices")], demo)
    assert (config.fleet.tpu, config.fleet.slices, config.seed) == ("v6e-4", 4, 5)


@pytest.mark.parametrize("text", ["[1]", "fleet: [", "fleet: 3", "version: 2", "seed: true"])
def test_bad_files_are_named(text, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"c\.yaml"):
        load_config(tmp_path / "c.yaml")
