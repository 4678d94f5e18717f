import csv
import datetime
import gzip
import io
import lzma
import os
import random
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from dstack.cli.console import Mistake
from dstack.cli.tables import text
from dstack.cli.tables.output import write_table
from dstack.cli.tables.sources import open_table
from dstack.cli.tables.table import Dialect, joined

pytestmark = pytest.mark.filterwarnings("ignore:Taking line")
CLEAN = "city,n\nKöln,01\nOslo,2\n"


def read(path, **dialect):
    table = open_table(str(path), Dialect(**dialect), ["city", "n"])
    names = table.find(["city", "n"], "the test needs")
    return pd.concat(table.batches(names)).to_numpy().tolist()


@pytest.mark.parametrize(
    ("content", "dialect"),
    [
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", ":"), {"sep": ":"}),
        (CLEAN.replace(",", ", "), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace("\n", ",\r\n"), {}),
        ("\ufeff" + CLEAN, {}),
        ('\n"CITY ","N"\n"Köln",01\n  \nOslo,2\n,\n', {}),
        (",city,n\n0,Köln,01\n1,Oslo,2", {}),
        ("Sales, 2024\n\n" + CLEAN, {"skip": 2}),
        ("Sales, 2024\n\n" + CLEAN, {}),
        ('"Sales" by city\ncity\nn;2\n' + CLEAN, {}),
        ("City,,\n,,\n" + CLEAN.replace("\n", ",\n"), {}),
        ("sep=:\r\n" + CLEAN.replace(",", ":"), {}),
        ("a,b,c,d;city;n\nx;Köln;01\nx;Oslo;2\n", {}),
        ("city,n,tags\nKöln,01,a|city|n|b|c\nOslo,2,\n", {}),
        (CLEAN.replace(",", "¦"), {"sep": "¦"}),
        (CLEAN.replace(",", "   "), {"sep": " "}),
        ('city, n\n"Köln", "01"\nOslo, 2\n', {}),
        ("city,n,,\nKöln,01\nOslo,2,,\n", {}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, content, dialect):
    path = tmp_path / "t [copy].csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    assert read(path, **dialect) == [["Köln", "01"], ["Oslo", "2"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (b"c\0i\0t\0y\0", "--encoding"),
        (b"Sales\n\ntown,size\nOslo,2\n", "Its columns are 'town', 'size'"),
        (b'city,"n\nOslo,2\n', "Line 1 .* quotation mark"),
        (gzip.compress(CLEAN.encode(), mtime=0), "must end in .gz"),
        (b"city n\nOslo 2\n", "--sep"),
        (b"city,n,City \n", "two columns called 'City'"),
        (b"city,n\nOslo,2\nRome\n", "Line 3 .* 1 field"),
        (b"city,n\nOslo,2,5\n", "Line 2 .* 3 fields"),
        (b'city,n\nOslo,"2\nRome,3\n', "Line 2 .* quotation mark"),
        (b"city,,n\nOslo,x,2\n", "Column 2 .* has no name"),
        pytest.param(b"x" * 5_000_000, "over 4 MB", id="endless"),
    ],
)
def test_a_file_that_cannot_be_read_safely_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(Mistake, match=message):
        read(tmp_path / "t.csv")


def test_rows_that_two_ditto_marks_join_are_warned_of(tmp_path):
    (tmp_path / "t.csv").write_text('city,note,n\nOslo,"a,\nb",1\nRome,",2\nBern,",3\n')
    with pytest.warns(UserWarning, match="Line 4 .* one row of 2 lines") as said:
        assert read(tmp_path / "t.csv") == [["Oslo", "1"], ["Rome", "3"]]
    assert len(said) == 1


def test_compressed_files_are_read_and_a_cut_one_is_refused(tmp_path):
    (tmp_path / "t.CSV.GZ").write_bytes(gzip.compress(CLEAN.encode()))
    (tmp_path / "t.csv.xz").write_bytes(lzma.compress(CLEAN.encode()))
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    assert [read(path) for path in tmp_path.iterdir()] == [[["Köln", "01"], ["Oslo", "2"]]] * 3
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:-12])
    with pytest.raises(Mistake, match="damaged"):
        read(tmp_path / "cut.csv.gz")


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd")
def test_a_pipe_is_read():
    source, sink = os.pipe()
    with open(source, "rb"):
        with open(sink, "wb") as pipe:
            pipe.write(CLEAN.encode())
        assert read(f"/dev/fd/{source}") == [["Köln", "01"], ["Oslo", "2"]]


def test_parquet_parts_are_read_in_order_with_their_folders_as_columns(tmp_path):
    (tmp_path / "city=Oslo").mkdir()
    (tmp_path / "_SUCCESS").touch()
    for n in (2, 10):
        pd.DataFrame({"n": [n]}, index=[f"r{n}"]).to_parquet(
            tmp_path / f"city=Oslo/part.{n}.parquet"
        )
    assert read(tmp_path) == read(tmp_path / "*" / "*.parquet") == [["Oslo", 2], ["Oslo", 10]]
    pd.DataFrame({"m": [1]}).to_parquet(tmp_path / "city=Oslo/part.11.parquet")
    with pytest.raises(Mistake, match="the same columns"):
        read(tmp_path)


def test_hidden_parquet_files_add_no_rows_and_a_padded_folder_stays_text(tmp_path):
    for folder in ("city=007/year=2024", "city=12/year=2024"):
        (tmp_path / folder).mkdir(parents=True)
        for name in ("part.0", "_tmp_part.0", ".part.0"):
            pd.DataFrame({"n": [1]}).to_parquet(tmp_path / folder / f"{name}.parquet")
    assert read(tmp_path) == read(tmp_path / "**" / "*.parquet") == [["007", 1], ["12", 1]]
    assert len(read(tmp_path / "*" / "*" / "_tmp*")) == 2


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("distinct", [1, 50])
def test_batches_are_bounded_in_bytes(tmp_path, monkeypatch, name, distinct):
    monkeypatch.setattr("dstack.cli.tables.table.BATCH_BYTES", 10_000)
    frame = pd.DataFrame({"n": range(50), "note": [f"{n % distinct:>1000}" for n in range(50)]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    sizes = [
        len(batch) for batch in open_table(str(tmp_path / name), Dialect(), []).batches(["note"])
    ]
    assert sum(sizes) == 50
    assert max(sizes) <= 10


@pytest.mark.parametrize("name", ["b.parquet.gzip", "b.snappy.parquet", "c0_0"])
def test_a_part_is_known_by_its_contents_and_other_files_are_named(tmp_path, name):
    for n, part in enumerate(["a.parquet", name]):
        pd.DataFrame({"city": ["Oslo"], "n": [n]}).to_parquet(tmp_path / part)
    (tmp_path / "more.csv").write_text(CLEAN)
    with pytest.warns(UserWarning, match="Skipped 1 file .* 'more.csv'"):
        assert read(tmp_path) == [["Oslo", 0], ["Oslo", 1]]
    assert read(tmp_path / name) == [["Oslo", 1]]


def test_parquet_keeps_its_categories_across_parts_and_takes_views_of_strings(tmp_path):
    text = "string_view" if int(pa.__version__.split(".")[0]) >= 21 else "string"  # if it can write
    for n, city in enumerate(["NA", "Oslo"]):
        part = {"city": pa.array([city]).dictionary_encode(), "n": pa.array(["01"], text)}
        pyarrow.parquet.write_table(pa.table(part), tmp_path / f"{n}.parquet")
    cells = joined(list(open_table(str(tmp_path), Dialect(), []).batches(["city", "n"])))
    assert cells["city"].cat.categories.tolist() == ["NA", "Oslo"]
    assert cells["n"].str.len().tolist() == [2, 2]


def workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_sheet_is_found_below_its_title_and_keeps_the_types_of_its_cells(tmp_path):
    day = datetime.datetime(2024, 2, 1)
    rows = [["Sales"], [], [None, "city", "n"], [None, day, 1.234], [], [None, None, "n/a"], [" "]]
    path = workbook(tmp_path / "t.xlsx", Notes=[["See the next sheet"]], Data=rows)
    for sheet in ("data", "2"):
        days, numbers = zip(*read(path, sheet=sheet), strict=True)
        assert numbers == (1.234, None, "n/a")
        assert days[0] == day
    with pytest.raises(Mistake, match="--sheet chooses from 'Notes', 'Data'"):
        read(path)
    with pytest.raises(Mistake, match="no sheet 'Sales'"):
        read(path, sheet="Sales")


def test_a_workbook_that_is_damaged_or_too_large_is_refused(tmp_path, monkeypatch):
    path = workbook(tmp_path / "t.xlsx", Data=[["city", "n"], ["Oslo", 2, "x"]])
    with pytest.raises(Mistake, match=r"Column 3 .* no name, but row 2"):
        read(path)
    (tmp_path / "cut.xlsx").write_bytes(path.read_bytes()[:-30])
    with pytest.raises(Mistake, match="damaged"):
        read(tmp_path / "cut.xlsx")
    monkeypatch.setattr("dstack.cli.tables.table.MAX_TEXT_BYTES", 100)
    with pytest.raises(Mistake, match="over the limit"):
        read(path)


def outcome(path):
    """Return each row after its line's number, or the line that an error names."""
    try:
        batches = open_table(str(path), Dialect(), ["a", "b"]).batches(["a", "b"])
        return [row for batch in batches for row in batch.reset_index().to_numpy().tolist()]
    except Mistake as error:
        return int(error.message.split()[1])


def outcome_by_the_csv_module(content):
    spaced = content.startswith("a, b")
    reader = csv.reader(io.StringIO(content, newline=""), strict=True, skipinitialspace=spaced)
    rows, line = [], 1
    try:
        for row in reader:
            if len(row) == 2:
                rows.append([line, *row])
            elif "".join(row).strip():
                return line
            line = reader.line_num + 1
    except csv.Error:
        return line
    while not "".join(rows[-1][1:]).strip():
        rows.pop()
    return rows[1:]


CELLS = ["1", "x y", "", " é", '"q"', '"a,b"', '"a""b"', '"a\n\nb"', '"c\r\n"', 'a"b', "\ufeff"]
ENDS = ["\n"] * 20 + ["\r\n", "\r", "\n\n", "\n \n", ",\n", "\n,\n"]


@pytest.mark.slow
def test_any_text_gives_the_cells_lines_and_errors_of_the_csv_module(tmp_path, monkeypatch):
    rng, errors = random.Random(0), 0
    monkeypatch.setattr(text, "HEAD_ROWS", 1)
    for _ in range(200):
        lines = [
            ",".join(rng.choices([*CELLS * 4, '"x', '"a"b'], k=2)) + rng.choice(ENDS)
            for _ in range(rng.randrange(7))
        ]
        content = "".join([rng.choice(["a,b\n", "a, b\n"]), *lines])[: rng.choice([None, -1])]
        (tmp_path / "t.csv").write_bytes(content.encode())
        monkeypatch.setattr(text, "BLOCK_CHARACTERS", rng.choice([3, 20, 1000]))
        expected = outcome_by_the_csv_module(content)
        assert outcome(tmp_path / "t.csv") == expected, content
        errors += isinstance(expected, int)
    assert errors > 20


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.xlsx", "t.parquet"])
def test_any_text_that_is_written_is_read_back_and_is_no_formula(tmp_path, name):
    rng, pieces = random.Random(1), [*"''=+-@ \t\r\n\x01\",;1é", "ve", "#N/A"]
    cells = ["".join(rng.choices(pieces, k=n % 4)) + rng.choice("x1") for n in range(400)]
    frame = pd.DataFrame({"=city": cells, "n": np.arange(400)})
    write_table(iter([frame[:100], frame[100:]]), list(frame), path := tmp_path / name)
    back = pd.concat(open_table(str(path), Dialect(), ["n"]).batches(["=city", "n"]))
    assert back["=city"].tolist() == cells
    if name == "t.xlsx":
        assert {cell.data_type for cell in openpyxl.load_workbook(path).active["A"]} == {"s"}
    elif name == "t.csv":
        raw = pd.read_csv(path, dtype=str)["'=city"]
        assert not raw.str.match(r"\s*[=@]|\s*[+-].*[a-z=@]").any()
