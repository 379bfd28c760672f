"""Table files as people save them give the clean file's rows, or an error that names the cause."""

import csv
import gzip
import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from tests.helpers import create_animals, write_images
from tfcl import Learner, UserError
from tfcl.data.numbers import WrittenNumbers
from tfcl.data.readers.columns import Columns
from tfcl.data.readers.local import read_dataset, read_inputs
from tfcl.preprocessing.table import TableEncoder

FRAME = create_animals()[0].assign(kind=create_animals()[1])


def format_csv(frame=FRAME, **options):
    return frame.to_csv(**{"index": False} | options)


def format_mass(template, **options):
    masses = FRAME["body mass"].map(template, na_action="ignore")
    return format_csv(FRAME.assign(**{"body mass": masses}), **options)


def format_bytes(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def write_workbook(buffer, sheet_names=("data",)):
    with pd.ExcelWriter(buffer, engine="openpyxl") as writer:
        pd.DataFrame({"About": ["A survey"]}).to_excel(writer, sheet_name="cover", index=False)
        for name in sheet_names:
            pd.DataFrame({"Survey 2026": []}).to_excel(writer, sheet_name=name, index=False)
            FRAME.to_excel(writer, sheet_name=name, index=False, startrow=2)


def read_and_encode(content, path, **flags):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    train = read_dataset(path, Columns(label_column="kind", **flags)).train
    rows = TableEncoder.fit(train.x, is_dense=False, extractors={}).encode(train.x)
    return np.nan_to_num(rows, nan=-7).tolist(), train.y.tolist(), train.content_hashes.tolist()


def format_german(mass):
    return f"{mass:,}".translate(str.maketrans(",.", ".,"))


TOTAL = f"{FRAME['body mass'].sum()},,,{FRAME['age'].sum()},Total\n"
VARIANTS = {
    "tabs.csv": format_csv(sep="\t"),
    "decimal commas.csv": format_csv(sep=";", decimal=","),
    "Excel.csv": format_csv(lineterminator="\r\n", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "row numbers.csv": format_csv(index=True, na_rep="NA"),
    "spaces.csv": format_csv(na_rep="?").replace(",", " , ").replace("True", "TRUE"),
    "trailing empty fields.csv": format_csv().replace("\n", ",,\n") + ",,,,,,\n\n",
    "title.csv": "Survey, 2026\n\n" + format_csv(),
    "padded title.csv": "Survey,,,,\n,,,,\n" + format_csv(),
    "sep line.csv": "sep=;\n" + format_csv(sep=";"),
    "footer.csv": format_csv() + TOTAL + "\nSource: a survey\n",
    "repeated header.csv": format_csv(FRAME[:50]) + format_csv(FRAME[50:]),
    "Windows.csv": format_csv().encode("cp1252"),
    "UTF-16.txt": format_csv(sep="\t").encode("utf-16"),
    "thousands.csv": format_mass("{:,}".format),
    "German.csv": format_mass(format_german, sep=";"),
    "currency.csv": format_mass("${:,.2f}".format),
    "unit.csv": format_mass("{} g".format),
    "a.csv.gz": gzip.compress(format_csv().encode()),
    "a.parquet": format_bytes(FRAME.to_parquet),
    "a.jsonl": FRAME.to_json(orient="records", lines=True),
    "a.xlsx": format_bytes(write_workbook),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_is_read_like_the_clean_file(name, tmp_path):
    expected = read_and_encode(format_csv(), tmp_path / "clean.csv")
    assert read_and_encode(VARIANTS[name], tmp_path / name) == expected


STRAY_QUOTES = "kind,size,item\n" + "a,1,pipe\n" * 3 + 'a,2,"pipe\n' + "b,3,pipe\n" * 4 + 'b,4,3"\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv().replace("kind", "Kind"), "Did you mean Kind"),
        (format_csv() + "1,x,True,3,\n", "Row 122 .* has no 'kind'"),
        (format_csv() + "1,x,True,3,#N/A\n", "Row 122 .* the error #N/A"),
        (format_csv() + "1,x,True,3,cat,7\n", "do not fit its header"),
        ('mass,kind\n"1,250",a\n"2,500",b\n', "'1,250', in which the comma may mark .* --decimal"),
        ("mass;kind\n950;a\n1.250;b\n", "point may mark thousands"),
        ("mass;kind\n3.950;a\n1.250;b\n", "point may mark thousands"),
        ("", "no rows"),
        ('kind\ttext\na\t"Best\nb\tbroke\nb\tjust 12"\nb\tx\n', "quotation mark in row 2"),
        (STRAY_QUOTES, "quotation mark in row 5 .* 5 further rows"),
        ("a;b;c;kind\n0.5;0,5;1.250;p\n", "point may mark thousands"),
    ],
    ids=range(11),
)
def test_error_names_the_cause_of_an_ambiguous_file(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_and_encode(content, tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("mass;kind\n950;a\n1.250;b\n", {"decimal": ","}, [[950], [1250]]),
        ("mass;kind\n950;a\n1.250;b\n", {"decimal": "."}, [[950], [1.25]]),
        ('mass,kind\n"1,250",a\n', {"decimal": "."}, [[1250]]),
        ("mass;size;kind\n950;2,5;a\n1.000;3;b\n", {}, [[950, 2.5], [1000, 3]]),
        ("масса,kind\n1,кот\n".encode("cp1251"), {"encoding": "cp1251"}, [[1]]),
    ],
)
def test_flag_or_other_column_resolves_an_ambiguity(content, flags, expected, tmp_path):
    assert read_and_encode(content, tmp_path / "a.csv", **flags)[0] == expected


def test_wrong_encoding_names_the_flag(tmp_path):
    with pytest.raises(UserError, match="Give its --encoding"):
        read_and_encode(VARIANTS["Windows.csv"], tmp_path / "a.csv", encoding="utf-8")


def test_several_matching_worksheets_need_a_flag(tmp_path):
    content = format_bytes(lambda buffer: write_workbook(buffer, ("May", "June")))
    with pytest.raises(UserError, match=r"May, June. Choose one with --sheet"):
        read_and_encode(content, tmp_path / "a.xlsx")
    assert len(read_and_encode(content, tmp_path / "a.xlsx", sheet="June")[0]) == len(FRAME)


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.jsonl", "a.csv.gz"])
def test_truncated_file_is_rejected(name, tmp_path):
    with pytest.raises(UserError, match=name):
        read_and_encode(VARIANTS[name][:300], tmp_path / name)


@pytest.mark.parametrize(
    ("text", "mark", "expected"),
    [
        ("(1,234.50)", ".", -1234.5),
        ("1 234,5 €", ",", 1234.5),
        ("chf 1'234", ".", 1234),
        ("₹12,34,567", ".", 1234567),
        ("-$3", ".", -3),
        ("−1.5e3", ".", -1500),
        ("12%", ".", 12),
        ("1,23", ".", np.nan),
        ("1.2.3", ",", np.nan),
    ],
)
def test_written_number(text, mark, expected):
    np.testing.assert_array_equal(WrittenNumbers.from_texts([text]).parse(mark), [expected])


def test_multiline_text_and_a_class_named_total_are_data(tmp_path):
    rows = 'text,size,kind\n"one,\ntwo, three",1,part\nfour,2,part\nfive,4,part\nsix,9,total\n'
    (tmp_path / "a.csv").write_text(rows)
    assert len(read_dataset(tmp_path / "a.csv", Columns(label_column="kind")).train) == 4


def test_one_long_label_does_not_widen_the_others(tmp_path):
    labels = ["a", "b"] * 5000 + ["x" * 3000]
    pd.DataFrame({"kind": labels, "size": np.linspace(0, 1, len(labels))}).to_csv(
        tmp_path / "a.csv"
    )
    tracemalloc.start()
    train = read_dataset(tmp_path / "a.csv", Columns(label_column="kind")).train
    learner = Learner("ncm").fit(train.x, train.y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6
    assert learner.classes_.tolist() == sorted(set(labels))


def test_directories_that_are_not_classes_are_rejected(tmp_path):
    write_images(tmp_path / "segmentation/train", {"images": (9, 9, 9), "masks": (0, 0, 0)})
    with pytest.raises(UserError, match="as for segmentation"):
        read_dataset(tmp_path / "segmentation")
    write_images(tmp_path / "download", {"train": (9, 9, 9)})
    (table := tmp_path / "download/train.csv").write_text("file,kind\n0.png,a\n1.png,b\n")
    with pytest.raises(UserError, match=r"train\.csv has the labels"):
        read_dataset(tmp_path / "download")
    read_dataset(table, Columns(label_column="kind", image_column="file")).train.x.check_readable()


def test_long_column_has_one_type_in_all_rows(tmp_path):
    other_fields = ",1" * 40
    rows = (
        f"1.50{other_fields},a\n" * 20_000
        + f"V58{other_fields},b\n" * 20_000
        + f"1.50{other_fields},a\n"
    )
    (tmp_path / "a.csv").write_text(f"code,{','.join(f'c{n}' for n in range(40))},kind\n{rows}")
    table = read_dataset(tmp_path / "a.csv", Columns(label_column="kind")).train.x
    assert table.read_categories("code")[1] == ["1.50", "v58"]


def test_decimal_commas_with_missing_values_and_ignored_columns(tmp_path):
    (tmp_path / "a.csv").write_text("a;b;v;v;kind\n1,5;5,125;1.2;x;p\nNaN;7;1.3;y;q\n")
    columns = Columns(label_column="kind", ignore_columns=("v",))
    frame = read_dataset(tmp_path / "a.csv", columns).train.x.frame
    np.testing.assert_array_equal(frame, [[1.5, 5.125], [np.nan, 7]])


def test_tsv_file_with_indented_text_and_three_decimals(tmp_path):
    (tmp_path / "a.tsv").write_text('a\tb\tkind\n1.125\t0.5\t"p\n\tq"\n2\t1\tr\n')
    train = read_dataset(tmp_path / "a.tsv", Columns(label_column="kind")).train
    assert (train.x.frame["a"].tolist(), train.y.tolist()) == ([1.125, 2], ["p\n\tq", "r"])


def test_blank_line_in_a_single_column_keeps_its_row_index(tmp_path):
    (tmp_path / "a.csv").write_text("\ntext\nfirst\n\nthird\n\n")
    assert read_inputs(tmp_path / "a.csv", Columns(text_column="text"))[1] == [0, 1, 2]
