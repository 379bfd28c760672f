import csv
import io
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest

from tests.helpers import create_blobs, write_images
from tfcl import Learner, UserError
from tfcl.cli.commands import learn, main, predict

RED, GREEN, BLUE = 220 * np.eye(3)


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_dataset(path, labels):
    """Writes blobs for `labels` to `path`, and returns the `--dataset` flag."""
    x, y = create_blobs(labels)
    np.savez(path, x=x, y=y)
    return f"--dataset={path}"


def test_learn_continues_in_a_new_process_without_earlier_images_or_extractor_file(
    command, tmp_path, capsys
):
    model_flag = f"--model_dir={tmp_path / 'pets'}"
    keras.Sequential([keras.Input((6, 6, 3)), keras.layers.AveragePooling2D(3)]).save(
        tmp_path / "custom.keras"
    )
    january = write_images(tmp_path / "january", {"red, dark": RED, "=green": GREEN})
    learn.main([model_flag, f"--dataset={january}", f"--extractor={tmp_path / 'custom.keras'}"])
    shutil.rmtree(january)
    (tmp_path / "custom.keras").unlink()

    february = write_images(tmp_path / "february", {"blé": BLUE}, size=(20, 30))
    process = command("learn", model_flag, f"--dataset={february}")
    assert (process.returncode, process.stderr) == (0, "")
    assert "has 3 classes" in process.stdout
    assert not (tmp_path / "cache").exists()

    input_directory = write_images(
        tmp_path / "new", {"1": RED, "2": GREEN, "3": BLUE}, count=1, seed=1
    )
    capsys.readouterr()
    predict.main([model_flag, f"--inputs={input_directory}"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["label"] for row in rows] == ["red, dark", "'=green", "blé"]
    assert rows[0]["input"] == str(input_directory / "1" / "0.png")
    assert 0.5 < float(rows[0]["probability"]) <= 1


def test_duplicate_data_and_conflicting_flags_do_not_modify_the_model(tmp_path, capsys):
    flags = [
        f"--model_dir={tmp_path / 'model'}",
        write_dataset(tmp_path / "a.npz", [0, 1]),
        "--mixture_rank=3",
    ]
    learn.main(flags)
    original_contents = read_file_contents(tmp_path / "model")
    learn.main(flags)
    assert "nothing has changed" in capsys.readouterr().out
    for flag in (
        "--method=ar",
        "--mixture_rank=4",
        "--extractor=supcon",
        "--ar_top=1",
        "--start_from=x",
    ):
        with pytest.raises(UserError, match=flag.partition("=")[0]):
            learn.main([*flags, write_dataset(tmp_path / "b.npz", [2]), flag])
    assert read_file_contents(tmp_path / "model") == original_contents

    shutil.rmtree(tmp_path / "model" / "saved_model")  # Simulates a kill before the export.
    learn.main(flags)
    assert (tmp_path / "model" / "saved_model" / "saved_model.pb").exists()


def test_start_from_does_not_modify_the_source_run(tmp_path, capsys):
    main.main(
        ["--dataset=digits", "--method=slda", "--split=0-1/2", f"--output_dir={tmp_path / 'run'}"]
    )
    original_contents = read_file_contents(tmp_path / "run")
    learn.main(
        [f"--model_dir={tmp_path / 'copy'}", f"--start_from={tmp_path / 'run'}", "--dataset=digits"]
    )
    assert "Accuracy on 360 test samples: 0.9" in capsys.readouterr().out
    assert len(Learner.load(tmp_path / "copy").tasks) == 3
    assert read_file_contents(tmp_path / "run") == original_contents


def test_concurrent_writers_both_add_their_classes(tmp_path):
    arguments = [
        sys.executable,
        "-m",
        "tfcl.learn",
        f"--model_dir={tmp_path / 'model'}",
        "--method=slda",
    ]
    writers = [
        subprocess.Popen([*arguments, write_dataset(tmp_path / f"{label}.npz", [label])])
        for label in range(2)
    ]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert Learner.load(tmp_path / "model").classes_.tolist() == [0, 1]
