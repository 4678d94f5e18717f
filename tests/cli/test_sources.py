import gzip
import lzma
import os
import zipfile
from unittest import mock

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstack.cli.console import Mistake
from dstack.cli.options import Dialect
from dstack.cli.tables import text
from dstack.cli.tables.sources import open_table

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
    sizes = [len(batch) for batch in open_table(str(tmp_path / name), Dialect()).batches(["note"])]
    assert sum(sizes) == 50
    assert max(sizes) <= 10


def outcome(path):
    try:
        batches = open_table(str(path), Dialect()).batches(["a", "b"])
        return [row for batch in batches for row in batch.reset_index().to_numpy().tolist()]
    except Mistake as error:
        return error.message


CELLS = ["1", "x y", "", " ", " é", '"q"', '"a,b"', '"a""b"', '"a\nb"', '"\r\n"', 'a"b', "\ufeff"]
LINES = st.lists(st.sampled_from([*CELLS * 4, '"', '"a"b']), min_size=2, max_size=2).map(",".join)
ENDS = st.sampled_from(["\n"] * 9 + ["\r\n", "\r", "\n\n", "\n \n", ",\n", ""])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.sampled_from(["a,b\n", "a, b\n"]),
    st.lists(st.tuples(LINES, ENDS).map("".join), max_size=6),
    st.sampled_from([3, 20, 1000]),
)
@pytest.mark.slow
def test_blocks_give_the_cells_lines_and_errors_of_the_csv_module(
    tmp_path_factory, header, lines, size
):
    path = tmp_path_factory.getbasetemp() / "blocks.csv"
    path.write_bytes("".join([header, *lines]).encode())
    with mock.patch.object(text, "split_block", return_value=None):
        expected = outcome(path)
    with mock.patch.multiple(text, BLOCK_CHARACTERS=size, _HEAD_LINES=50 if size == 20 else 1):
        found = outcome(path)
    assert found == expected or expected.startswith(found)


def test_an_ordinary_file_is_not_read_a_record_at_a_time(tmp_path):
    (tmp_path / "t.csv").write_bytes(b'a,b\r\n"x\r\n""y""",1\r\n\r\nz,2')
    record = text.TextTable._record
    with mock.patch.object(text.TextTable, "_record", autospec=True, side_effect=record) as slow:
        assert outcome(tmp_path / "t.csv") == [[2, 'x\r\n"y"', "1"], [5, "z", "2"]]
    assert slow.call_count == 1  # the header
