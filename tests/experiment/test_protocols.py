import numpy as np
import pytest

from tfcl import UserError
from tfcl.cli.flagfiles import BUNDLED_FLAGFILE_DIRECTORY
from tfcl.cli.flags import EXPERIMENT_OPTION_GROUPS, parse_flags
from tfcl.experiment.plan import create_plan
from tfcl.experiment.protocols import plan_tasks
from tfcl.experiment.settings import Protocol
from tfcl.experiment.views import IDENTITY_VIEW, View, create_domain_views

LABELS = np.tile(np.arange(6), 100)
SUPCON_FLAGS = ("--extractor=supcon", "--extractor_pool=", "--extractor_blocks=")
SPLIT = [(4, 1), (0, 5), (2, 3)]


def count_task_samples(seed=0, **protocol):
    """Returns [tasks, classes], the numbers of training samples."""
    tasks = plan_tasks(Protocol(**protocol), SPLIT, LABELS, seed)
    return np.array([np.bincount(LABELS[task.rows], minlength=6) for task in tasks])


def create_plan_from_flags(*arguments):
    return create_plan(parse_flags(arguments, None, EXPERIMENT_OPTION_GROUPS).create_experiment())


def test_shots_subsample_every_task_but_the_first():
    assert count_task_samples(shots=5).sum(axis=0).tolist() == [5, 100, 5, 5, 100, 5]


def test_imbalance_decreases_class_sizes_geometrically_in_training_order():
    class_sizes = count_task_samples(imbalance=32).sum(axis=0)
    assert class_sizes[[4, 1, 0, 5, 2, 3]].tolist() == [100, 50, 25, 12, 6, 3]


def test_blur_distributes_a_fraction_evenly_over_other_tasks():
    assert count_task_samples(blur=0.1).tolist() == [
        [5, 90, 5, 5, 90, 5],
        [90, 5, 5, 5, 5, 90],
        [5, 5, 90, 90, 5, 5],
    ]


@pytest.mark.parametrize("seed", range(20))
def test_tasks_are_disjoint_deterministic_and_contain_their_classes(seed):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(6), rng.integers(1, 30, 6)))
    subsampling = (
        {"shots": rng.integers(1, 9), "imbalance": rng.uniform(1, 200)} if seed % 2 else {}
    )
    protocol = Protocol(blur=rng.choice([0, 0.3, 1]), **subsampling)
    tasks = plan_tasks(protocol, SPLIT, y, seed)
    rows = np.concatenate([task.rows for task in tasks])
    assert len(set(rows)) == len(rows)
    assert subsampling or len(rows) == len(y)
    assert all(set(task.classes) <= set(y[task.rows]) for task in tasks)
    repeated_tasks = plan_tasks(protocol, SPLIT, y, seed)
    np.testing.assert_array_equal(np.concatenate([task.rows for task in repeated_tasks]), rows)


def test_domains_have_all_classes_and_views_skip_the_first_task():
    tasks = plan_tasks(Protocol(domains="rotated:4"), SPLIT, LABELS, 0)
    assert [(len(task.rows), task.views[0].value) for task in tasks] == [
        (600, angle) for angle in (0, 45, 90, 135)
    ]
    tasks = plan_tasks(Protocol(views=2), SPLIT, LABELS, 0)
    assert [len(task.views) for task in tasks] == [1, 3, 3]


def test_views_match_reference_implementations(rng):
    images = rng.integers(1, 256, (20, 8, 8, 3), np.uint8)
    np.testing.assert_array_equal(
        View("rotated", 90).transform(images), np.rot90(images, axes=(1, 2))
    )

    first, second, third = (view.transform(images) for view in create_domain_views("permuted:3"))
    assert first is images
    assert not np.array_equal(second, third)
    pixels = [sorted(map(bytes, x.reshape(20, 64, 3).swapaxes(0, 1))) for x in (images, second)]
    assert pixels[0] == pixels[1]  # The permutation is the same for every image.

    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for image, cropped in zip(padded, View("cropped").transform(images), strict=True):
        crops = [image[top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
        assert any(
            np.array_equal(cropped, candidate)
            for crop in crops
            for candidate in (crop, crop[:, ::-1])
        )
    assert not np.array_equal(View("cropped").transform(images), IDENTITY_VIEW.transform(images))


@pytest.mark.parametrize("order_flag", ["--class_order=1993", "--split=7,3,99/0-2/50"])
def test_no_flagfile_pretrains_on_a_later_task(order_flag, tmp_path):
    x = np.zeros((200, 4, 4, 3), np.uint8)
    y = np.arange(200) % 100
    np.savez(tmp_path / "hundred.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    paths = [
        *BUNDLED_FLAGFILE_DIRECTORY.glob("*cifar100*.cfg"),
        *BUNDLED_FLAGFILE_DIRECTORY.glob("*mini_imagenet*.cfg"),
    ]
    paths = [path for path in paths if not path.stem.endswith(("_online", "_offline"))]
    assert len(paths) > 30
    for path in paths:
        plan = create_plan_from_flags(
            f"--flagfile={path}", f"--dataset={tmp_path / 'hundred.npz'}", order_flag
        )
        assert plan.extractor.extractor_classes == ",".join(map(str, plan.split[0]))
        assert len(plan.split) > 1
    supcon_plan = create_plan_from_flags(
        f"--flagfile={path}", f"--dataset={tmp_path / 'hundred.npz'}", order_flag, *SUPCON_FLAGS
    )
    assert supcon_plan.extractor.extractor_classes == plan.extractor.extractor_classes


def test_pretraining_data_follows_the_protocol(caplog):
    flags = ["--dataset=digits", "--extractor=resnet32", "--split=B4-Inc3"]
    assert create_plan_from_flags(*flags).extractor.extractor_classes == "0,1,2,3"
    class_counts = np.bincount(create_plan_from_flags(*flags, "--imbalance=100").pretraining_set.y)
    assert class_counts[0] > 20 * class_counts[7]
    shuffled_plan = create_plan_from_flags(*flags, "--extractor_classes=0-3", "--class_order=1")
    assert shuffled_plan.extractor.extractor_classes == ",".join(map(str, shuffled_plan.split[0]))
    assert create_plan_from_flags(*flags, "--extractor_classes=0-5").leaked_class_count == 2
    assert "2 classes of later tasks" in caplog.text
    assert create_plan_from_flags(*flags, "--extractor=supcon").leaked_class_count == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--domains=shuffled:3", "permuted:N or rotated:N"),
        ("--domains=rotated:0", "from 1 to 999"),
        ("--domains=rotated:2 --blur=0.1", "--blur cannot be combined with --domains"),
        ("--stream=10 --views=2", "used once"),
        ("--domains=rotated:2", "requires images, but the samples are vectors"),
        ("--imbalance=0.01", "at least 1"),
    ],
)
def test_invalid_protocol_raises_user_error(flags, message, tmp_path):
    np.savez(tmp_path / "rows.npz", x_train=np.eye(600, 3), y_train=LABELS)
    with pytest.raises(UserError, match=message):
        create_plan_from_flags(f"--dataset={tmp_path / 'rows.npz'}", *flags.split())
