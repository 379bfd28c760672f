import csv
import io

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.helpers import create_animals
from tfcl import Learner, UserError
from tfcl.cli.commands import edit, evaluate, learn, main, predict
from tfcl.data.tables import Table
from tfcl.preprocessing.table import TableEncoder


def test_columns_are_matched_by_name_in_python_and_in_the_export(tmp_path):
    Learner().fit(*create_animals()).save(tmp_path / "model")
    learner = Learner.load(tmp_path / "model")
    second_frame, y = create_animals(labels=("heron", "cat"), seed=1)
    learner.partial_fit(second_frame[second_frame.columns[::-1]], y).export(tmp_path / "served")
    x, y = create_animals(labels=("heron", "cat", "None"), seed=2)
    x.loc[1, "habitat"] = "unheard of"
    x.loc[2, "habitat"] = " PRE\u0300S DE NONE\xa0"
    assert learner.score(x[sorted(x)].assign(extra=1), y) > 0.98
    assert learner.feature_names_in_.tolist() == x.columns.tolist()

    exported = tf.saved_model.load(tmp_path / "served")
    inputs = {
        name: tf.constant(x[name].to_numpy("float32", na_value=np.nan))
        for name in x
        if name != "habitat"
    }
    inputs["habitat"] = tf.constant(x["habitat"].fillna("").tolist())
    signature_outputs = exported.signatures["serving_default"](
        **{name.replace(" ", "_"): values for name, values in inputs.items()}
    )
    for outputs in (exported.serve(inputs), signature_outputs):
        np.testing.assert_allclose(outputs["probabilities"], learner.predict_proba(x), atol=1e-5)


def test_categories_beyond_the_reserved_slots_stay_distinct():
    learner = Learner("slda").fit(pd.DataFrame({"town": ["a", "b"] * 3}), [0, 1] * 3)
    towns = pd.DataFrame({"town": [f"town {index}" for index in range(40)] * 3})
    learner.partial_fit(towns, np.arange(120) % 2)
    assert len(np.unique(learner.transform(towns), axis=0)) == 40


def test_numeric_table_and_array_are_interchangeable(rng):
    y = np.arange(40) % 2
    x = rng.normal(size=(40, 3)) + 9 * y[:, None]
    frame = pd.DataFrame(x, columns=list("abc"))
    assert Learner().fit(frame, y).score(x, y) == Learner().fit(x, y).score(frame, y) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(columns="age"), "lacks the model's column 'age'"),
        (lambda x: x.rename(columns={"habitat": "Habitat"}), "Did you mean Habitat"),
        (lambda x: x.assign(age="old"), "'age' contains numbers, but has 'old' in row 0"),
        (lambda x: x.assign(age=np.inf), "'age' contains numbers, but has 'inf'"),
        (lambda x: pd.concat([x, x["age"]], axis=1), "Two columns are called 'age'"),
    ],
)
def test_error_names_the_invalid_column(change, message):
    x, y = create_animals()
    with pytest.raises(UserError, match=message):
        Learner().fit(x, y).partial_fit(change(x), y)


def test_commands_reuse_the_stored_column_flags(tmp_path, capsys):
    for name, labels in (("a", ("cat", "None")), ("b", ("heron",))):
        x, y = create_animals(labels=labels)
        x.assign(kind=y, id=[f"{name}{n}" for n in x.index]).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    model_flag = f"--model_dir={tmp_path / 'model'}"
    column_flags = ["--label_column=kind", "--ignore_columns=id"]
    learn.main([model_flag, f"--dataset={tmp_path / 'a.csv'}", *column_flags])
    learn.main([model_flag, f"--dataset={tmp_path / 'b.csv'}"])
    capsys.readouterr()
    predict.main([model_flag, f"--inputs={tmp_path / 'a.csv'}"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["input"], row["label"]) for row in rows[1:3]] == [("1", "None"), ("2", "cat")]
    main.main(
        [
            f"--dataset={tmp_path / 'a.csv'}",
            *column_flags,
            "--split=0/1",
            f"--output_dir={tmp_path / 'run'}",
        ]
    )
    assert "Final accuracy 1.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("known_label", "new_label"), [("cat", "Cat"), ("dog", "dog "), ("03", 3), ("3", "3.0")]
)
def test_similar_label_requires_an_explicit_policy(known_label, new_label):
    def fit_learner():
        return Learner().fit(np.eye(2), [known_label, "other"])

    with pytest.raises(UserError, match=f"'{new_label}' is nearly '{known_label}'"):
        fit_learner().partial_fit([[1, 0]], [new_label])
    assert (
        len(fit_learner().partial_fit([[1, 0]], [new_label], similar_labels="same").classes_) == 2
    )
    distinct = fit_learner().partial_fit([[1, 0]], [new_label], similar_labels="distinct")
    assert len(distinct.partial_fit([[1, 0]], [new_label]).classes_) == 3


def test_conflicting_column_names_are_renamed_in_an_export(tmp_path, rng):
    frame = pd.DataFrame(
        rng.normal(size=(8, 6)), columns=["T", "t", "self", "label", "class", "2 é"]
    )
    Learner().fit(frame, np.arange(8) % 2).export(tmp_path / "served")
    inputs = (
        tf.saved_model.load(tmp_path / "served").signatures["serve"].structured_input_signature[1]
    )
    assert set(inputs) == {"T_0", "t_1", "self_2", "label_3", "class_4", "column_2__"}


def test_integer_code_is_the_same_category_with_a_decimal_point():
    learner = Learner().fit(pd.DataFrame({"code": pd.Categorical([1, 2] * 5)}), [1, 2] * 5)
    assert learner.predict(pd.DataFrame({"code": ["2.0", "1.0", 2.0]})).tolist() == [2, 1, 2]


def test_spaces_within_a_category_are_equivalent_also_in_the_export(tmp_path):
    learner = Learner().fit(pd.DataFrame({"town": ["New York", "Los\xa0Angeles"] * 5}), [1, 2] * 5)
    towns = ["new\xa0 york", " Los Angeles", "Los\tAngeles\u3000"]
    expected = learner.predict_proba(pd.DataFrame({"town": ["New York", *["Los\xa0Angeles"] * 2]}))
    assert expected.argmax(axis=1).tolist() == [0, 1, 1]
    np.testing.assert_array_equal(learner.predict_proba(pd.DataFrame({"town": towns})), expected)
    learner.export(tmp_path / "export")
    export = tf.saved_model.load(tmp_path / "export")
    outputs = export.serve({"town": tf.constant(towns)})
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5)


def create_measurements(row_count, seed):
    """Returns a table that two numeric columns separate. Only class 0 has missing values."""
    rng = np.random.default_rng(seed)
    y = np.arange(row_count) % 3
    x = pd.DataFrame(rng.normal(size=(row_count, 3)) + np.outer(y, [5, 5, 0]), columns=list("abc"))
    x["clerk"] = rng.choice(["ann", "bo"], row_count)
    x.loc[[0, 3], ["c", "clerk"]] = None
    return x, y


@pytest.mark.parametrize("change", [{"c": np.nan}, {"clerk": None}, {"clerk": "someone new"}])
def test_missing_value_or_new_category_does_not_dominate_the_other_columns(change):
    x, y = create_measurements(150, seed=1)
    assert Learner().fit(*create_measurements(300, seed=0)).score(x.assign(**change), y) > 0.97


@pytest.mark.parametrize(
    ("name", "start"), [("id", 1), ("CustomerID", 9), ("Unnamed: 0", 0), ("created_at", 1.7e12)]
)
def test_ids_and_timestamps_are_ignored(name, start, tmp_path):
    def create_sorted_table(seed):
        x, y = create_measurements(90, seed)
        row_indices = np.argsort(y, kind="stable")
        return x.iloc[row_indices].assign(**{name: start + 1000 * seed + np.arange(90)}), y[
            row_indices
        ]

    Learner().fit(*create_sorted_table(0)).save(tmp_path / "model")
    learner = Learner.load(tmp_path / "model").partial_fit(*create_sorted_table(1))
    x, y = create_sorted_table(2)
    assert learner.score(x, y) == learner.score(x.drop(columns=name), y) > 0.97


def test_measurements_named_like_ids_or_times_are_kept(rng):
    x = pd.DataFrame({"mass index": rng.random(30), "time": range(30), "room no": [1, 2] * 15})
    assert list(TableEncoder.fit(Table.from_values(x), False, {}).columns) == x.columns.tolist()
    learner = Learner().fit(x := x.assign(id=range(30)), [0, 1] * 15)
    np.testing.assert_array_equal(learner.transform(x.to_numpy()), learner.transform(x))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "2", "3"] * 9 + ["4+"] * 2, "categories"),
        (["1", "2", "3"] * 9 + ["3o"], "has '3o' in row 27"),
        (["0-17"] * 5, "categories"),
        (["36 months", "60 months"] * 5, "categories"),
        ([f"{n} kg" for n in range(30)], "numbers"),
        ([f"{n}{'kg' if n % 5 else 'lb'}" for n in range(30)], "has '0lb' in row 0"),
        (["2024-01-17", "17 Jan 2024", "2024-01-18T10:00:00Z"], "dates"),
        ([""] * 5, "numbers"),
        ([str(n / 7) for n in range(20)] + ["#DIV/0!"] * 8, "numbers"),
        ([str(n / 7) for n in range(20)] + ["unknown"] * 8, "has 'unknown' in row 20"),
        ([f"where is my card number {n}" for n in range(20)] + ["help"] * 8, "--text_column"),
        (["a.jpg", "b.jpg", "c.jpg"], "--image_column"),
    ],
)
def test_kind_of_a_string_column_is_inferred(values, expected):
    try:
        actual = TableEncoder.fit(
            Table.from_values(pd.DataFrame({"a": values})), False, {}
        ).column_kinds["a"]
    except UserError as error:
        actual = str(error)
    assert expected in actual


def test_category_columns_flag_is_stored_and_leading_zeros_are_optional(tmp_path, capsys):
    rows = [f"0{code},{code % 2}\n" for code in range(2100, 2112)] * 5
    (tmp_path / "a.csv").write_text("zip,kind\n" + "".join(rows))
    (tmp_path / "b.csv").write_text("zip,kind\n" + "".join(row[1:] for row in rows))
    model_flag = f"--model_dir={tmp_path / 'm'}"
    column_flags = ["--label_column=kind", "--category_columns=zip"]
    learn.main([model_flag, f"--dataset={tmp_path / 'a.csv'}", *column_flags])
    assert "Read as categories: zip." in capsys.readouterr().out
    evaluate.main([model_flag, f"--dataset={tmp_path / 'b.csv'}"])
    assert "60 samples: 1.0000" in capsys.readouterr().out


def test_evaluating_a_similar_label_requires_an_explicit_policy():
    learner = Learner().fit(np.eye(2), ["cat", "dog"])
    y = ["Cat", "dog"]
    with pytest.raises(UserError, match="'Cat' is nearly 'cat'"):
        learner.evaluate(np.eye(2), y)
    assert learner.evaluate(np.eye(2), y, similar_labels="same")["samples"] == 2
    assert Learner().fit(np.eye(2), [0, 1]).evaluate(np.eye(2), ["0.0", "1.0"])["accuracy"] == 1


@pytest.mark.parametrize("method", ["mixture", "ncm"])
def test_column_with_many_added_categories_supports_merge_and_forget(method):
    def create_towns(indices, label):
        frame = pd.DataFrame({"town": [f"town {index}" for index in indices] * 4})
        return frame, [label] * len(frame)

    other_learner = (
        Learner(method)
        .fit(*create_towns(range(3), "a"))
        .partial_fit(*create_towns(range(3, 30), "b"))
    )
    learner = Learner(method).fit(*create_towns(range(30, 32), "c")).merge(other_learner)
    assert learner.predict(create_towns([1, 29, 31], "")[0])[:3].tolist() == ["a", "b", "c"]
    assert len(learner.forget(["b"])._model.preprocessor.encoder.columns["town"].categories) == 5


def test_slda_merges_numeric_tables():
    x, y = create_measurements(300, seed=0)
    x = x.drop(columns="clerk")
    sequential = Learner("slda").fit(x[y == 0], y[y == 0]).partial_fit(x[y > 0], y[y > 0])
    merged = (
        Learner("slda").fit(x[y > 0], y[y > 0]).merge(Learner("slda").fit(x[y == 0], y[y == 0]))
    )
    np.testing.assert_allclose(merged.predict_proba(x), sequential.predict_proba(x), atol=1e-5)


def test_dense_method_excludes_an_identifier_and_rejects_a_new_column():
    x, y = create_measurements(90, seed=0)
    learner = Learner("slda").fit(x.assign(ticket=np.arange(90)), y)
    assert learner.score(x, y) > 0.97
    with pytest.raises(UserError, match="not started with the column 'colour'"):
        learner.partial_fit(x.assign(colour=1), y)


def test_table_gains_and_loses_columns(tmp_path, rng):
    def create_rows(row_count):
        y = rng.integers(2, size=row_count)
        frame = pd.DataFrame({"weak": y + 2 * rng.normal(size=row_count), "empty": np.nan})
        return (
            frame,
            y,
            {"strong": 5 * y + rng.normal(size=row_count), "empty": np.where(y, "p", "q")},
        )

    learner = Learner().fit(*create_rows(300)[:2])
    x, y, new_columns = create_rows(600)
    learner.partial_fit(x.assign(**new_columns), y).save(tmp_path / "model")
    x, y, new_columns = create_rows(300)
    assert learner.score(x.assign(**new_columns), y) > 0.97
    assert learner.score(x.assign(empty=new_columns["empty"]), y) > 0.9

    edit.main([f"--model_dir={tmp_path / 'model'}", "--drop_columns=strong,empty"])
    learner = Learner.load(tmp_path / "model")
    expected = learner.predict_proba(x[["weak"]])
    np.testing.assert_array_equal(learner.predict_proba(x.assign(**new_columns)), expected)
    assert 0.52 < learner.score(x, y) < 0.7


@pytest.mark.parametrize(("method", "min_accuracy"), [("mixture", 0.97), ("slda", 0.8)])
def test_dates_are_features_in_python_and_in_the_export(method, min_accuracy, tmp_path, rng):
    dates = pd.Timestamp("2023-12-01") + pd.to_timedelta(rng.integers(24 * 400, size=400), "h")
    y = np.asarray(dates.dayofweek > 4)
    learner = Learner(method).fit(
        pd.DataFrame({"day": dates[:300].strftime("%d/%m/%Y %H:%M")}), y[:300]
    )
    expected = learner.predict_proba(pd.DataFrame({"day": dates[300:]}))
    assert np.mean(expected.argmax(axis=1) == y[300:]) > min_accuracy
    texts = (
        dates[300:]
        .tz_localize("UTC")
        .tz_convert("Etc/GMT+3")
        .strftime("%Y-%m-%dT%H:%M:%S%z")
        .tolist()
    )
    np.testing.assert_array_equal(learner.predict_proba(pd.DataFrame({"day": texts})), expected)
    learner.export(tmp_path / "served")
    exported = tf.saved_model.load(tmp_path / "served")
    outputs = exported.serve({"day": tf.constant([*texts, ""])})
    expected = learner.predict_proba(pd.DataFrame({"day": [*texts, None]}))
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-4)


def test_category_is_named_only_once_three_rows_have_had_it(tmp_path):
    def find_stored_text(learner):
        learner.save(tmp_path / "model")
        return b"".join(path.read_bytes() for path in (tmp_path / "model").iterdir())

    learner = Learner().fit(
        pd.DataFrame({"who": ["ann", "bob"] * 5 + ["jane@example.com"]}), [0, 1] * 5 + [1]
    )
    row = pd.DataFrame({"who": ["jane@example.com"]})
    assert b"jane" not in find_stored_text(learner.partial_fit(row, [1]))
    assert b"jane" in find_stored_text(learner.partial_fit(row, [1]))
    assert b"jane" not in find_stored_text(learner.remove(row, [1]))


def test_column_of_unknown_categories_is_reported(caplog):
    x, y = create_animals()
    Learner().fit(x, y).predict(x.assign(habitat="elsewhere"))
    assert "'habitat', 120 of 120 rows have a category that the model does not know" in caplog.text


def test_column_with_thousands_of_categories_is_used_in_little_memory(rng):
    codes = rng.integers(3000, size=24_000)
    x = pd.DataFrame({"postcode": np.char.add("z", codes.astype(str))})
    learner = Learner().fit(x[:20_000], codes[:20_000] % 2)
    assert learner.score(x[20_000:], codes[20_000:] % 2) > 0.95
    assert sum(array.nbytes for array in learner.method_.get_state().values()) < 8e6
