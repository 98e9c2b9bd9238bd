import random
from collections import Counter

import pytest

from tests.support.csv_forms import check_cuts_change_nothing, check_damaged_file, check_written_table


def outcomes(check, path, count):
    return Counter(check(random.Random(seed), path) for seed in range(count))


def test_a_table_in_any_form_gives_its_values_or_names_a_doubt_that_is_there(tmp_path):
    assert all(outcome.startswith("right") for outcome in outcomes(check_written_table, tmp_path / "x", 200))


def test_damage_gives_rows_or_a_clear_error(tmp_path):
    assert outcomes(check_damaged_file, tmp_path / "x", 80).keys() == {"read", "refused"}


@pytest.mark.parametrize("first", [0, 1000])
def test_cuts_and_the_fast_parser_change_nothing(tmp_path, first):
    assert all(check_cuts_change_nothing(random.Random(first + seed), tmp_path / "x") for seed in range(20))
