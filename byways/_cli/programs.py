"""The demos."""

import importlib.util
from dataclasses import dataclass

from byways.cluster.config.loader import Setting
from byways.cluster.config.schema import Config
from byways.cluster.errors import ConfigError


@dataclass(frozen=True)
class Demo:
    """An example, and the fleet that it runs on unless the user chooses another."""

    file: str
    tpu: str
    slices: int
    fewest_slices: int = 1
    needs: tuple[str, str] | None = None  # a module, and what installs it
    uses_ray: bool = False

    @property
    def module(self) -> str:
        return f"byways.examples.{self.file}"

    @property
    def defaults(self) -> list[Setting]:
        return [Setting("fleet", {"tpu": self.tpu, "slices": self.slices}, "the demo")]

    def check(self, config: Config, *, embedded: bool) -> None:
        if self.uses_ray and embedded:
            raise ConfigError("this demo uses the fleet's Ray; leave out --embedded")
        if self.needs and importlib.util.find_spec(self.needs[0]) is None:
            raise ConfigError(f"this demo needs {self.needs[0]}; pip install {self.needs[1]}")
        if config.fleet.slices < self.fewest_slices:
            raise ConfigError(
                f"fleet.slices is {config.fleet.slices}, but this demo needs at least "
                f"{self.fewest_slices}; pass --slices {self.slices}"
            )


DEMOS = {
    "rl": Demo("rl_loop", "v5e-4", slices=3),
    "matmul": Demo("matmul", "v5e-16", slices=2, fewest_slices=2),
    "train": Demo("train", "v5e-4", slices=1),
    "pipeline": Demo("pipeline", "v5e-4", slices=4),
    "inference": Demo("inference", "v5e-16", slices=1),
    "elastic": Demo(
        "elastic_train",
        "v5e-4",
        slices=3,
        fewest_slices=2,
        needs=("pathwaysutils", "pathwaysutils"),
    ),
    "parquet": Demo("parquet_input", "v5e-16", slices=1),
    "ray-data": Demo("ray_data", "v5e-4", slices=1, needs=("pandas", "'ray[data]'"), uses_ray=True),
}


def demo_named(name: str) -> Demo:
    if name not in DEMOS:
        raise ConfigError(f"there is no demo {name!r}; valid are {', '.join(DEMOS)}")
    return DEMOS[name]
