import pyarrow as pa
import pytest

from airflow_torch.spark.predict.spreads import OutputSpreads

NAN = float("nan")


def spreads_of(classes=("cab", "van"), **outputs):
    """Each row is a partition of its own."""
    rows, total = pa.record_batch(outputs), OutputSpreads(classes)
    rows = rows.add_column(0, "key", pa.array(range(len(rows))))
    for at in range(len(rows)):
        one = OutputSpreads(classes)
        assert list(map(len, one.watch([rows[at : at + 1]], key_count=1))) == [1]
        total.merge(one)
    return total.to_json()


@pytest.mark.parametrize(
    ("values", "of", "classes"),
    [
        ([[0.1, 0.9], [2.0, -1.0], [0.0, 3.0], [NAN, 1.0], None], "highest", {"van": 2, "cab": 1}),
        ([1, 1, 0, None], "ids", {"van": 2, "cab": 1}),
        ([[1, 1], [], [0]], "ids", {"van": 2, "cab": 1}),
        ([5, 5, 0], "values", {"5": 2, "0": 1}),
        ([True, True, False], "values", {"True": 2, "False": 1}),
        (["cab", "van"], "values", {"cab": 1, "van": 1}),
        (["yes", "yes", "no", "yes"], "values", {"yes": 3, "no": 1}),
        (pa.array(["cab", None], pa.string_view()), "values", {"cab": 1}),
    ],
)
def test_classes_are_counted_by_name(values, of, classes):
    [found] = spreads_of(y=values)
    assert (found["of"], [(one["name"], one["count"]) for one in found["classes"]]) == (
        of,
        [*classes.items()],
    )


@pytest.mark.parametrize(
    ("values", "low", "high", "count"),
    [([1.5, NAN, None, -2.0], -2, 1.5, 2), (range(100), 0, 99, 100), ([[1.0, 2.0, 3.0]] * 2, 1, 3, 6)],
)
def test_numbers_get_a_histogram(values, low, high, count):
    [found] = spreads_of(y=values)
    assert (*found["spread"][:2], sum(found["spread"].counts)) == (low, high, count)


@pytest.mark.parametrize("values", [["Dear Ann", "Dear Bo"], [b"x", b"x"], [{"a": 1}], [NAN], [None]])
def test_free_text_and_other_values_are_not_shown(values):
    assert spreads_of(y=values) == [{"name": "y", "of": None}]


def test_of_two_outputs_of_whole_numbers_neither_is_taken_for_the_class():
    assert [one["of"] for one in spreads_of(kind=[0, 1], is_sure=[1, 1])] == ["values", "values"]


def test_of_many_classes_the_most_common_are_named():
    [found] = spreads_of([f"c{at}" for at in range(50)], y=[*range(50), 7])
    assert (found["classes"][0], len(found["classes"])) == ({"name": "c7", "count": 2}, 12)
    assert (found["class_count"], found["count"]) == (50, 51)


@pytest.mark.parametrize(("values", "names"), [([2, 2, 1], ["2", "1"]), ([2, 2, 0], ["3", "1"])])
def test_numbers_that_are_all_classes_are_not_taken_for_ids(values, names):
    [found] = spreads_of([1, 2, 3], stars=values)
    assert [one["name"] for one in found["classes"]] == names
