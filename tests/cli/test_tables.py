"""CSV and Parquet files, in ``train`` and in ``run``."""

from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.files.tape_file import read_tape
from tests.cli.models import REFERENCE, blobs, classifier_logits, layer, table_rows, values

duckdb = pytest.importorskip("duckdb", reason="the tables extra is not installed")
NAMES = ["chêne", "cèdre", "érable"]
COLUMNS = ["BMI", "größe", "m²", "âge"]
DATA = blobs(12)
CLEAN = [["BMI", "kind", *COLUMNS[1:]]] + [
    [str(x[0]), NAMES[y], *map(str, x[1:])] for x, y in zip(DATA["x"], DATA["y"], strict=True)
]


def text(rows=CLEAN, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def write(content, name="table.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def changed(row, column, cell):
    rows = [list(each) for each in CLEAN]
    rows[row][column] = cell
    return text(rows)


@pytest.fixture
def train(cli, model):
    def invoke(*words, data="table.csv", source=model, status=0):
        return cli("train", source, "--data", data, "--save", "out.tape", *REFERENCE, *words, status=status)

    return invoke


def test_the_label_input_s_column_gives_the_labels_and_the_others_the_input(train, model):
    tape = tg.Tape()
    weights = layer(tape, "fc", 2, 3)
    with tape.record("train"):
        tg.cross_entropy(
            tg.linear(tape.input("x", ("batch", 3)), *weights), tape.input("y", ("batch",), "int64")
        ).backward()
        tg.optim.SGD(weights).step()
    tape.save(model)
    write("width,y,height,age\n1.5,0,-2,3\n")
    np.savez("data.npz", x=[[1.5, -2, 3]], y=[0])

    assert train().stdout.split()[:4] == train(data="data.npz").stdout.split()[:4]


BLANK = [""] * 5
SAVED = {
    "clean": text(),
    "as a spreadsheet saves it": "\ufeff"
    + text([["Arbres, été 2020", *BLANK[1:]], BLANK, *CLEAN[:5], BLANK, *CLEAN[5:], BLANK], ";", "\r\n"),
    "a short title": "Trees\n\n" + text() + "\n\n",
    "decimal commas in Windows-1252": text(separator=";").replace(".", ",").encode("cp1252"),
    "tabs in UTF-16": text(separator="\t", end="\r\n").encode("utf-16"),
    "quotes, spaces and an empty column": text([[f'" {cell}"' for cell in row] + [""] for row in CLEAN]),
    "an index of pandas": text([[str(number - 1) if number else "", *row] for number, row in enumerate(CLEAN)]),
    "accents apart": text().replace("è", "e\u0300", 1).replace("â", "a\u0302"),
}


@pytest.mark.parametrize("name", [*SAVED, "parquet"])
def test_a_table_gives_the_arrays_result_however_it_was_saved(train, name):
    np.savez("data.npz", **DATA)
    train("--batch-size", 5, data="data.npz")
    expected, path = values("out.tape"), write(SAVED.get(name, text()), "table [1].csv")
    if name == "parquet":
        duckdb.read_csv(write(text())).write_parquet(path := "table [1].data")

    train("--batch-size", 5, "--label", "kind", data=path)

    np.testing.assert_equal(values("out.tape"), expected)
    assert read_tape("out.tape").metadata["table"] == {"columns": COLUMNS, "label": "kind", "classes": NAMES}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (changed(3, 2, ""), "row 3, column 'größe' is empty"),
        (changed(3, 1, " "), "row 3, column 'kind' is empty"),
        ("Title\n" + changed(12, 0, "#N/A"), "row 12, column 'BMI' holds '#N/A', which is not a number"),
        (changed(1, 4, "NaN"), "row 1, column 'âge' holds 'NaN', which is not a number"),
        (changed(1, 4, "1e39"), "holds '1e39', which float32 cannot hold"),
        (changed(2, 4, '"1,234"'), "holds '1,234', which is not a number; write all numbers with a decimal point"),
        (changed(2, 2, "1,5"), "row 2 has a value in column 6, which has no name"),
        (text([*CLEAN, CLEAN[1][:3]]), "row 13, column 'm²' is empty"),
        (changed(2, 1, "pin"), "has 4 classes, but the network scores 3"),
        (changed(0, 0, "âge"), "two columns with the name 'âge'"),
        (changed(0, 1, "sort"), "no column 'kind' for the labels: choose one of 'BMI', 'sort'"),
        (text([row[:4] for row in CLEAN]), "takes 4 columns, but table.csv has 3 for it"),
        (text().encode("utf-16")[:-1], "the text is damaged"),
        ("", "table.csv is empty"),
        (text(CLEAN[:1]), "has no rows below its header"),
        ("1,2,3,4,0\n1,2,3,4,1\n", "needs a header"),
        ("a,b,c,d,kind\n" + "".join(f"1,2,3,4,{y}\n" for y in (0, 1, 7, 2)), "row 3, column 'kind' holds '7', but"),
        ("a,b,c,d,kind\n1,2,3,4,0.5\n", "holds '0.5', which int64 cannot hold"),
    ],
)
def test_a_bad_table_is_explained_before_the_first_step(train, content, message):
    write(content)

    assert message in train("--label", "kind", status=1).stderr
    assert not Path("out.tape").exists()


def test_a_trained_tape_finds_its_columns_by_name_and_answers_in_words(cli, train):
    train("--label", "kind", "--epochs", 3, data=write(text()))
    write(text([["id", *reversed(row)] for row in CLEAN], ";"), "new.csv")

    result = cli("run", "out.tape", "-i", "new.csv", "--batch-size", 5, *REFERENCE)

    odds = np.exp(classifier_logits(values("out.tape"), DATA["x"]))
    header, *rows = table_rows(result.stdout)
    assert header == ["row", "class", "probability"]
    assert [row[:2] for row in rows] == [[str(at + 1), NAMES[best]] for at, best in enumerate(odds.argmax(1))]
    np.testing.assert_allclose([float(row[2]) for row in rows], odds.max(1) / odds.sum(1), rtol=1e-5)
    assert "not used from new.csv: 'id'" in result.stderr
    write(changed(0, 3, "area"))
    assert "lacks the columns 'm²'" in cli("run", "out.tape", "-i", "table.csv", status=1).stderr


def test_validation_and_further_training_keep_the_classes_numbers(train):
    held = write(text([list(reversed(row)) for row in CLEAN if row[1] != NAMES[0]]), "held.csv")

    shown = train("--label", "kind", "--epochs", 12, "--validation-data", held, data=write(text())).stdout

    assert "validation accuracy 1 " in shown.splitlines()[-1]
    train(data=held, source="out.tape")
    assert read_tape("out.tape").metadata["table"] == {"columns": COLUMNS, "label": "kind", "classes": NAMES}
    message = train("--label", "kind", "--validation-data", write(changed(4, 1, "pin"), held), status=1).stderr
    assert "held.csv: row 4, column 'kind' holds 'pin', which is no class of the training data" in message


def test_numbers_that_are_not_class_numbers_are_names(cli, train):
    write(
        "a,b,c,d,y\n"
        + "".join(f"{','.join(map(str, x))},{(-1, 2, 10)[y]}\n" for x, y in zip(*DATA.values(), strict=True))
    )

    assert "from 0: '-1', '2', '10'" in train("--epochs", 12).stderr
    assert [row[1] for row in table_rows(cli("run", "out.tape", "-i", "table.csv", *REFERENCE).stdout)[1:4]] == [
        "-1",
        "2",
        "10",
    ]


def test_a_regression_answers_with_values(cli, train):
    write("a,b,c,flag,price\n1,2,3,TRUE,0.5\n4,5,6,false,1.5\n")

    train("--loss", "mse", "--new-head", 1, "--label", "price")
    cli("run", "out.tape", "-i", "table.csv", "-o", "answers.csv", *REFERENCE)

    header, *rows = table_rows(Path("answers.csv").read_text())
    assert header == ["row", "logits"]
    expected = classifier_logits(values("out.tape"), np.array([[1, 2, 3, 1], [4, 5, 6, 0]]))
    np.testing.assert_allclose(np.array(rows, float), np.c_[[1, 2], expected], rtol=1e-5)


def test_a_label_that_equals_the_label_column_s_name_makes_no_header(cli, train, model):
    rows = "".join(f"1,2,3,{at},{'nny'[at % 3]}\n" for at in range(6))

    assert "choose one of 'a', 'b', 'c', 'd', 'passed'" in train(data=write("a,b,c,d,passed\n" + rows), status=1).stderr
    assert "has 5 for it" in cli("run", model, "-i", "table.csv", *REFERENCE, status=1).stderr


def test_columns_may_be_named_by_numbers(cli, train):
    assert " 2 examples" in train(data=write("Title\n0,1,2,3,y\n5,6,7,8,0\n0,1,2,3,1\n")).stderr
    assert len(table_rows(cli("run", "out.tape", "-i", write("0,1,2,3\n5,6,7,8\n"), *REFERENCE).stdout)) == 2


def test_a_workbook_is_refused_with_advice(train):
    assert "save the sheet as CSV" in train(data=write(b"PK\x03\x04", "table.xlsx"), status=1).stderr
