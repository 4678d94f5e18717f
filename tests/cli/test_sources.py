import gzip
import lzma
import os
import zipfile

import pandas as pd
import pytest

from dstack.cli.console import Mistake
from dstack.cli.options import Dialect
from dstack.cli.sources import open_table

CLEAN = "city,n\nKöln,01\nOslo,2\n"


def read(path, **dialect):
    table = open_table(str(path), Dialect(**dialect))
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
        ('\n"CITY ","N"\n"Köln",01\n  \n,\nOslo,2\n,\n', {}),
        (",city,n\n0,Köln,01\n1,Oslo,2", {}),
        ("Sales, 2024\n\n" + CLEAN, {"skip": 2}),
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
        (b"Sales\n\ncity,n\nOslo,2\n", "--skip 2"),
        (b"sep=;\ncity;n\nOslo;2\n", "--skip 1"),
        (b"a,b,c,d;city;n\nx;Oslo;2\n", "--sep ';'"),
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


def test_compressed_files_are_read_and_a_cut_one_is_refused(tmp_path):
    (tmp_path / "t.CSV.GZ").write_bytes(gzip.compress(CLEAN.encode()))
    (tmp_path / "t.csv.xz").write_bytes(lzma.compress(CLEAN.encode()))
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    assert [read(path) for path in tmp_path.iterdir()] == [[["Köln", "01"], ["Oslo", "2"]]] * 3
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:-12])
    with pytest.raises(Mistake, match="damaged"):
        read(tmp_path / "cut.csv.gz")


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
