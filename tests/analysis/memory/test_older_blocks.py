"""A GPU's blocks from earlier windows keep their lines, unless they may have been freed."""

import polars as pl

from torchblame.analysis.memory.older import with_older_blocks
from torchblame.store.schema import NONE, Role

# Steps end at 10, 20 and 30; sight is lost at 50, and the peak is at 70.
STEP_ENDS = pl.Series([10, 20, 30, 80])
COLUMNS = ["address", "bytes", "stack", "born_ns", "died_ns", "seen", "freed", "role"]


def left(address, size, stack, born_ns=5, role=NONE):
    return (address, size, stack, born_ns, 50, True, False, role)


def listed(address, size):
    return (address, size, NONE, 50, 100, False, False, Role.PARAMETER)


def held(total_bytes, *rows):
    blocks = pl.DataFrame(rows, COLUMNS, orient="row").with_columns(owner=1, kind=0, phase=0)
    live = blocks.filter(pl.col("died_ns") > 70)
    found = with_older_blocks(live, blocks, 70, total_bytes, STEP_ENDS)
    return dict(found.select("stack", "bytes").iter_rows())


def test_a_weight_in_the_census_gets_its_line_and_its_blocks_size():
    assert held(512, left(0, 512, 1), listed(0, 400)) == {1: 512}


def test_a_larger_storage_at_that_address_is_another():
    assert held(1024, left(0, 512, 1), listed(0, 1024)) == {NONE: 1024}


def test_data_that_nothing_lists_explains_the_rest_of_the_total():
    assert held(1536, left(0, 512, 1), left(512, 1024, 2), listed(0, 512)) == {1: 512, 2: 1024}


def test_but_not_if_it_cannot_all_be_there():
    workspace = left(4096, 512, 3, role=Role.CUBLAS_WORKSPACE)
    assert held(1536, left(0, 1024, 1), left(1024, 1024, 2), workspace) == {3: 512}


def test_nor_once_its_place_is_taken_or_its_free_was_seen():
    over_it = (512, 512, 3, 60, 100, True, False, NONE)
    its_free = (4096, 512, NONE, 50, 65, False, True, NONE)
    assert held(4096, left(0, 1024, 1), left(4096, 512, 2), over_it, its_free) == {3: 512}


def test_nor_if_the_windows_last_step_made_it():
    assert held(4096, left(0, 512, 1, born_ns=25), left(512, 512, 2, born_ns=15)) == {2: 512}
