import pytest

from tfcl import UserError
from tfcl.data.splits import NAMED_SPLITS, format_split, resolve_split

TEN_LABELS = list(range(10))


def test_named_splits_have_the_expected_task_sizes():
    sizes = {name: list(map(len, resolve_split(name, list(range(100))))) for name in NAMED_SPLITS}
    assert sizes["D7-1^3B"] == [7, 1, 1, 1]
    assert sizes["D2-2^4B"] == [2] * 5
    assert sizes["D20-1^5B"] == [20] + [1] * 5
    assert [sizes[f"T{n}"] for n in (6, 11, 26)] == [[50] + [k] * (50 // k) for k in (10, 5, 2)]


def test_explicit_splits_accept_labels_indices_and_ranges():
    assert resolve_split("0-6/7/8, 9", TEN_LABELS) == [tuple(range(7)), (7,), (8, 9)]
    assert resolve_split("1000/17,3", [3, 17, 1000]) == [(1000,), (17, 3)]
    assert resolve_split("dog/0-1", ["ant", "cat", "dog"]) == [("dog",), ("ant", "cat")]
    assert resolve_split("1-2/10", ["01", "02", "10"]) == [("01", "02"), ("10",)]


def test_increment_splits_partition_the_sorted_labels():
    assert resolve_split("B4-Inc3", TEN_LABELS) == [(0, 1, 2, 3), (4, 5, 6), (7, 8, 9)]
    assert list(map(len, resolve_split("B0-Inc4", TEN_LABELS))) == [4, 4, 2]
    assert resolve_split("B10-Inc1", TEN_LABELS) == [tuple(TEN_LABELS)]
    assert resolve_split("B2-Inc1", ["1", "10", "2"]) == [("1", "2"), ("10",)]


def test_class_order_matches_pycil_for_any_split_syntax():
    labels = list(range(100))
    tasks = resolve_split("B50-Inc10", labels, class_order=1993)
    assert tasks[0][:8] == (68, 56, 78, 8, 23, 84, 90, 65)
    assert sorted(sum(tasks, ())) == labels
    assert resolve_split("T6", labels, class_order=1993) == tasks


def test_format_split_round_trips(rng):
    for labels in (TEN_LABELS, sorted([" a", "AC/DC", "b", "tench, Tinca", "0-2", "z"])):
        for _ in range(20):
            classes = tuple(rng.permutation(labels)[:3].tolist())
            assert resolve_split(format_split(classes, labels), labels) == [classes]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("0-6/99", "class 99"),
        ("0-6/6", "twice"),
        ("0-6//7", "empty"),
        ("6-0", "descending"),
        ("0-99999999999", "class 10"),
        ("D7-1^3", "Did you mean"),
        ("d7-1^3a", r"Did you mean D7-1\^3A"),
        ("b4_inc2", "Did you mean B4-Inc2"),
        ("B11-Inc2", "does not fit"),
        ("B4-Inc0", "does not fit"),
    ],
)
def test_invalid_splits_are_rejected(split, message):
    with pytest.raises(UserError, match=message):
        resolve_split(split, TEN_LABELS)
