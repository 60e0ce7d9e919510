"""The pipeline example, on a model whose ends cost next to nothing, so its stages are equal."""

from byways.examples import pipeline
from byways.transformer import PRESETS, Architecture

PRESETS["even"] = Architecture(8, 4096, 32, 32, 128, 131072, 128)
pipeline.main()
