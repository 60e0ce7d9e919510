import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet
from byways.programs.tiling import Tiling, cut_box, plan_pieces

FLEET = Fleet(parse_slice("v5e-16"), 2)
DATA = np.arange(144).reshape(12, 12)


@st.composite
def placed(draw):
    grid = draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
    tiles = draw(st.permutations(list(range(math.prod(grid))) * draw(st.integers(1, 2))))
    devices = draw(st.permutations(range(FLEET.devices)))[: len(tiles)]
    return Tiling(DATA.shape, grid, tuple(tiles)), tuple(devices)


@given(placed(), placed())
def test_any_reshard_moves_each_element_once_and_keeps_the_values(source, target):
    pieces = plan_pieces(FLEET, *source, *target)
    for shard in range(len(target[1])):
        mine, box = pieces.targets == shard, target[0].box(shard)
        parts = {i: DATA[np.ix_(*source[0].box(i))] for i in pieces.sources[mine]}
        assert pieces.elements[mine].sum() == math.prod(target[0].shard_shape)
        np.testing.assert_array_equal(cut_box(box, source[0], parts), DATA[np.ix_(*box)])
