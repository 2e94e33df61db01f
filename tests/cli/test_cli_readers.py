"""Files as people save them give the rows that they show, or a message that names the line."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fourfold
from fourfold.files.readers import InputFile

TABLE = 'id,text\n007,"A cat, asleep."\n008,"He said ""café"""\n'
ROWS = [{"id": "007", "text": "A cat, asleep."}, {"id": "008", "text": 'He said "café"'}]


@pytest.fixture
def read(tmp_path):
    def rows(content, name="in.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(InputFile(tmp_path / name, **options).rows([("text",)]))

    return rows


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE,
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.rstrip(),
        TABLE.replace("\n008", "\n\n  \n,\n008") + ",,\n\n",
        'id;text\n007;A cat, asleep.\n008;"He said ""café"""\n',
        'sep=|\nid|text\n007|A cat, asleep.\n008|He said "café"\n',
        'id\ttext\n007\tA cat, asleep.\n008\tHe said "café"\n',
        'id, text\n007, "A cat, asleep."\n008, "He said ""café"""\n',
        TABLE.replace("\n", ",\n"),
        "Reviews; spring\n" + TABLE,
        "Reviews,\n,\n" + TABLE,
        "Exported,2024-05-01\nBy,Ana\n\n" + TABLE,
    ],
)
def test_tables_as_spreadsheets_save_them(read, content):
    assert [(row.columns, row.problem) for row in read(content)] == [(row, None) for row in ROWS]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(*[st.text('ab ,;\t|"\r\né\u2028')] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_every_cell_comes_back_unchanged(tmp_path_factory, cells, delimiter, quoting):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("id", "text"), *cells])
    (path := tmp_path_factory.getbasetemp() / "cells.csv").write_bytes(text.getvalue().encode())
    found = [tuple(row.columns.values()) for row in InputFile(path).rows([("text",)])]
    assert found == [row for row in cells if "".join(row).strip()]


def test_rows_are_named_by_the_line_that_they_begin_on(read):
    rows = read('Title\n\nid,text\n1,"two\nlines"\n\n2,a,b\n3\n4,fine\n')
    assert [(row.place.rpartition(" ")[2], bool(row.problem)) for row in rows] == [
        ("4", False),
        ("7", True),
        ("8", True),
        ("9", False),
    ]
    assert rows[0].columns["text"] == "two\nlines"


def test_repeated_and_missing_column_names_lose_no_cell(read):
    assert read(",text,a,a,a_4\n0,x,1,2,3\n")[0].columns == {"": "0", "text": "x", "a": "1", "a_4_4": "2", "a_4": "3"}


def test_a_cell_may_be_longer_than_the_csv_module_allows_by_default(read):
    assert len(read("text\n" + "a" * 200_000)[0].columns["text"]) == 200_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,review\n1,good\n", "no column called 'text'. Line 1 has 'id', 'review'"),
        ("Title\n\nid;review\n1;good, really\n", "Line 3 has 'id', 'review'"),
        ("A first sentence\nA second\n", "--format text"),
        (",kind,body\n0,text,hello\n1,image,cat\n", "--header-line 2"),
        ('id,text\n1,fine\n2,"open\n3,more\n', "line 3: a quoted cell"),
        ("id,text\n1,café\n".encode("cp1252"), "line 2: this is not utf-8 text.*--encoding cp1252"),
        (TABLE.encode("utf-16"), "line 1: .*--encoding utf-16"),
    ],
)
def test_what_is_ambiguous_or_broken_is_explained(read, content, message):
    with pytest.raises(fourfold.Error, match=message):
        read(content)


def test_options_settle_what_a_file_does_not_say(read):
    for encoding in ("cp1252", "utf-16"):
        assert [row.columns for row in read(TABLE.encode(encoding), encoding=encoding)] == ROWS
    assert [row.columns for row in read("Group,Words\n" + TABLE, header_line=2)] == ROWS
    assert read('text\tn\n"Hi" he said\t1\n', "in.tsv", no_quotes=True)[0].columns["text"] == '"Hi" he said'
    assert read("id:text\n1:One, two\n", delimiter=":")[0].columns == {"id": "1", "text": "One, two"}


def test_a_lone_column_keeps_its_commas(read):
    assert [row.columns["text"] for row in read('text\nOne, two,\n"Three; four"\n')] == ["One, two,", "Three; four"]


def test_text_is_split_at_line_ends_only(read):
    content = "\ufeff one\u2028two\x0c \r\n\n \nthree"
    assert [row.columns["input"] for row in read(content, "in.txt")] == [" one\u2028two\x0c ", "three"]
    assert [row.columns["input"] for row in read("a\r\n\r\nb", "in.txt", format="document")] == ["a\n\nb"]


def test_json_lines(read):
    lines = [json.dumps(ROWS[0]), "", '{"text": "a",}', "[1]", '{"text": "\\ud83d"}', '"\\ud83d\\ude00"', "[" * 10**5]
    rows = read("\ufeff" + "\r\n".join(lines), "in.jsonl")
    assert [row.columns for row in rows if not row.problem] == [ROWS[0], {"text": "😀"}]
    assert [row.place[-1] for row in rows if row.problem] == ["3", "4", "5", "7"]


def test_parquet_rows_and_damage(read, tmp_path):
    times = pa.array([1, 2], pa.timestamp("ns"))
    pq.write_table(pa.Table.from_pylist(ROWS).append_column("at", times), tmp_path / "whole.parquet")
    content = (tmp_path / "whole.parquet").read_bytes()
    assert read(content, "in.parquet")[1].columns == ROWS[1] | {"at": "1970-01-01 00:00:00.000000002"}
    with pytest.raises(fourfold.Error, match="as Parquet"):
        read(content[:-20], "in.parquet")
