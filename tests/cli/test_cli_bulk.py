"""--output: what each format keeps, and that a stopped job ends as one that never stopped."""

import csv
import decimal
import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fourfold
from fourfold import bulk, storage
from fourfold.families import open_checkpoint
from fourfold.files import journal, output
from fourfold.files.rows import Row

SAMPLES = Path(__file__).parent / "samples"
FORMATS = ["jsonl", "csv", "parquet", "npy"]
TEXTS = [f"the cat sleeps {number}" for number in range(7)]
TABLE = "id,text\n" + "".join(f"00{number},{text}\n" for number, text in enumerate(TEXTS))


@pytest.fixture
def embed(cli, tiny):
    Path("in.csv").write_text(TABLE)

    def run(target, *options, source="in.csv", model=None, **streams):
        return cli("embed", model or tiny("bert"), "-i", source, "-o", target, "--batch-size", 2, *options, **streams)

    return run


def saved(name):
    """The rows of an output file, read by its format's own library."""
    if name.endswith("npy"):
        return [{"embedding": vector} for vector in np.load(name).tolist()]
    if name.endswith("parquet"):
        return pq.read_table(name).to_pylist()
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if name.endswith("csv") else map(json.loads, file))


def stop_at(monkeypatch, count, error):
    """Make one write to the disk get half way and fail."""
    calls, write = iter(range(10**6)), journal.write_through

    def failing(file, data, offset):
        if next(calls) == count:
            write(file, data[: len(data) // 2], offset)
            raise error
        write(file, data, offset)

    for module in (journal, output):
        monkeypatch.setattr(module, "write_through", failing)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_holds_the_exact_vectors_and_the_other_columns(embed, loaded, tiny, format):
    assert embed(f"out.{format}").status == 0
    rows = saved(f"out.{format}")
    vectors = [json.loads(row["embedding"]) if format == "csv" else row["embedding"] for row in rows]
    np.testing.assert_array_equal(np.array(vectors, np.float32), loaded(str(tiny("bert"))).embed(TEXTS))
    if format != "npy":
        assert [(row["id"], row["text"]) for row in rows] == [(f"00{n}", text) for n, text in enumerate(TEXTS)]
    assert sorted(os.listdir()) == ["in.csv", f"out.{format}"]


def test_a_result_never_takes_an_input_column(cli, tiny):
    Path("in.csv").write_text("Text ,Label,result_label\ntea,gold,old\n")
    outcome = cli("classify", tiny("bert", head="classes"), "-i", "in.csv", "-o", "out.csv")
    [row] = saved("out.csv")
    assert (row["Text "], row["Label"], row["result_label"]) == ("tea", "gold", "old")
    assert row["result_result_label"] == json.loads(row["labels"])[0]["label"]
    assert "'result_result_label'" in outcome.err


def test_a_column_that_comes_late_is_not_taken_either(embed):
    Path("in.jsonl").write_text('{"text": "a"}\n' * 3 + '{"text": "b", "embedding": "mine"}\n')
    embed("out.jsonl", source="in.jsonl").fails("line 4", "--result-prefix")
    assert embed("out.jsonl", "--result-prefix", "new_", "--overwrite", source="in.jsonl").status == 0
    assert saved("out.jsonl")[3]["embedding"] == "mine"


def test_formulas_stay_text_and_numbers_stay_numbers(embed):
    formulas, plain = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =A1", "\tx"], ["-3", "+1.5e3", "-1,5", "-", "a=b", "007"]
    Path("in.jsonl").write_text("".join(json.dumps({"text": "a", "=x": cell}) + "\n" for cell in formulas + plain))
    embed("out.csv", source="in.jsonl")
    assert [row["'=x"] for row in saved("out.csv")] == [f"'{cell}" for cell in formulas] + plain


def test_json_lines_are_copied_letter_for_letter(embed):
    line = '{"text": "a", "price": 1.10, "exact": 0.12345678901234567890123'
    Path("in.jsonl").write_text(line + "}\n")
    embed("out.jsonl", source="in.jsonl")
    assert Path("out.jsonl").read_text().startswith(line + ', "embedding": [')


def test_parquet_columns_keep_their_types(embed):
    columns = {
        "text": pa.array(TEXTS).dictionary_encode(),
        "small": pa.array([None] * 6 + [1], pa.int8()),
        "at": pa.array(range(7), pa.timestamp("ns", "UTC")),
        "price": [decimal.Decimal("1.10")] * 7,
        "blob": [b"\xff"] * 7,
        "nested": [{"a": [number]} for number in range(7)],
    }
    pq.write_table(pa.table(columns), "in.parquet", row_group_size=3)
    assert embed("out.parquet", source="in.parquet").status == embed("out.csv", source="in.parquet").status == 0
    before, after = pq.read_table("in.parquet"), pq.read_table("out.parquet")
    assert after.schema.field("embedding").type.value_type == pa.float32()
    assert after.drop_columns("embedding").schema == before.schema
    assert after.drop_columns(["embedding", "text"]).equals(before.drop_columns("text"))
    assert after["text"].to_pylist() == TEXTS
    assert [saved("out.csv")[6][name] for name in ("small", "price", "blob")] == ["1", "1.10", "ff"]


def test_json_columns_that_come_late_or_change_type_are_kept(embed):
    rows = [{"id": 1, "n": 1, "big": 2**60 + 1}, {"id": 2, "e": {}}, {"id": "x3", "n": 0.5, "big": 0.5, "late": [1]}]
    Path("in.jsonl").write_text("".join(json.dumps({"text": "a"} | row) + "\n" for row in rows))
    embed("out.parquet", source="in.jsonl")
    assert pq.read_table("out.parquet").drop_columns(["text", "embedding"]).to_pydict() == {
        "id": ["1", "2", "x3"],
        "n": [1, None, 0.5],
        "big": [str(2**60 + 1), None, "0.5"],
        "e": [None, "{}", None],
        "late": [None, None, [1]],
    }
    embed("out.csv", source="in.jsonl")
    assert [row["late"] for row in saved("out.csv")] == ["", "", "[1]"]


def test_no_file_is_overwritten_unasked_and_the_input_never(embed):
    Path("out.csv").write_text("precious")
    embed("out.csv").fails("--overwrite")
    embed("out.csv", "--overwrite", "--prompt", "unknown").fails("no prompt named")
    assert Path("out.csv").read_text() == "precious"
    os.link("in.csv", "hard.csv")
    os.symlink("in.csv", "soft.csv")
    for name in ("in.csv", "hard.csv", "soft.csv"):
        embed(name, "--overwrite").fails("is the input")
    assert Path("in.csv").read_text() == TABLE
    assert not list(Path().glob("*.fourfold-*"))
    assert embed("out.csv", "--overwrite").status == 0
    assert len(saved("out.csv")) == 7


@pytest.mark.parametrize("format", FORMATS)
def test_a_bad_row_keeps_those_before_it_and_the_job_goes_on_once_it_is_fixed(embed, format):
    embed(f"whole.{format}")
    Path("in.csv").write_text(TABLE.replace(TEXTS[3], ""))
    embed(f"out.{format}").fails("in.csv, line 5: Column 'text' is empty", "first 3 rows are saved")
    assert saved(f"out.{format}") == saved(f"whole.{format}")[:3]
    Path("in.csv").write_text(TABLE)
    assert "after 3 rows" in embed(f"out.{format}").err
    assert saved(f"out.{format}") == saved(f"whole.{format}")


@pytest.mark.parametrize("format", FORMATS)
def test_keep_going_keeps_a_bad_row_in_its_place(embed, format):
    Path("in.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"text": [5, 99999]}\nnot JSON\n{"text": "a"}\n')
    embed(f"out.{format}", source="in.jsonl").fails("line 3", "99999")
    embed(f"out.{format}", "--keep-going", source="in.jsonl").fails("line 3", "line 4", status=3)
    rows = saved(f"out.{format}")
    bad = [bool(np.isnan(row["embedding"]).all() if format == "npy" else row.get("error")) for row in rows]
    assert bad == [False, False, True, True, False]
    assert rows[0] == rows[4]


@pytest.mark.parametrize("format", FORMATS)
def test_a_job_stopped_at_any_write_resumes_with_each_row_once(embed, monkeypatch, format):
    embed(f"whole.{format}")
    for count in range(100):
        name = f"out{count}.{format}"
        with monkeypatch.context() as patch:
            stop_at(patch, count, KeyboardInterrupt() if count % 3 else OSError(errno.ENOSPC, "No space left"))
            stopped = embed(name)
        if stopped.status == 0:
            break
        stopped.fails("Interrupted" if count % 3 else "No space left", status=130 if count % 3 else 1)
        assert embed(name).status == 0
        assert saved(name) == saved(f"whole.{format}")
    assert 8 < count < 99
    assert not list(Path().glob("*.fourfold-*"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("input", "not the ones that were done"),
        ("option", "different prompt"),
        ("column", "different column"),
        ("weights", "different model"),
        ("output", "changed"),
        ("version", "format 3, from a later fourfold, so upgrade"),
        ("journal", "damaged"),
    ],
)
def test_only_the_same_job_resumes(embed, monkeypatch, tiny, change, reason):
    with monkeypatch.context() as patch:
        stop_at(patch, 5, KeyboardInterrupt())
        embed("out.jsonl")
    edits = {
        "input": ("in.csv", "001", "111"),
        "output": ("out.jsonl", "001", "111"),
        "version": ("out.jsonl.fourfold-journal", '"version": 2', '"version": 3'),
        "journal": ("out.jsonl.fourfold-journal", '": "embedding"', '": "embeddinf"'),
    }
    if change in edits:
        name, old, new = edits[change]
        Path(name).write_text(Path(name).read_text().replace(old, new))
    options = {"option": ["--prompt", "query: "], "column": ["--column", "id"]}.get(change, [])
    model = tiny("bert", num_hidden_layers=1) if change == "weights" else None
    before = Path("out.jsonl").read_bytes()
    embed("out.jsonl", *options, model=model).fails("cannot be resumed", reason)
    assert Path("out.jsonl").read_bytes() == before
    embed("out.jsonl", *options, "--overwrite", model=model)
    embed("fresh.jsonl", *options, model=model)
    assert saved("out.jsonl") == saved("fresh.jsonl")


def test_a_job_resumes_from_a_pipe_with_overwrite_and_with_its_model_moved(embed, monkeypatch, tiny):
    with monkeypatch.context() as patch:
        stop_at(patch, 5, KeyboardInterrupt())
        embed("out.jsonl", "--overwrite")
    moved = shutil.copytree(tiny("bert"), Path("moved").absolute())
    assert (
        "after 4 rows" in embed("out.jsonl", "--overwrite", "--format", "csv", source="-", stdin=TABLE, model=moved).err
    )
    assert [row["text"] for row in saved("out.jsonl")] == TEXTS


@pytest.mark.parametrize("format", FORMATS)
def test_a_job_that_an_earlier_release_began_is_finished(cli, loaded, monkeypatch, format):
    """The samples are jobs that were killed after two of three rows. They must never be made again."""
    shutil.copytree(SAMPLES / "job-2", ".", dirs_exist_ok=True)
    monkeypatch.setattr(fourfold, "__version__", "99.0")
    model = SAMPLES.parents[1] / "training" / "samples" / "model-1"
    outcome = cli("embed", model, "-i", "in.csv", "-o", name := f"out.{format}")
    assert outcome.status == 0 and "after 2 rows" in outcome.err, outcome.err
    vectors = [json.loads(row["embedding"]) if format == "csv" else row["embedding"] for row in saved(name)]
    np.testing.assert_allclose(vectors, loaded(str(model)).embed(TEXTS[:3]), atol=1e-4)
    assert not list(Path().glob(f"{name}.fourfold-*"))


def test_a_model_is_the_same_to_a_job_whatever_code_reads_it(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("FOURFOLD_CACHE", str(tmp_path))
    before = open_checkpoint(tiny("bert"))
    monkeypatch.setattr(storage, "code_digest", lambda *parts: "a later release")
    after = open_checkpoint(tiny("bert"))
    assert after.content == before.content and after.fingerprint != before.fingerprint


@pytest.mark.parametrize(("old", "new"), [('"bytes": ', '"bytes": 9'), ('"rows": 4', '"rows": "4"'), ("{", "\0")])
def test_a_damaged_line_of_the_journal_costs_only_its_batch(embed, monkeypatch, old, new):
    embed("whole.jsonl")
    with monkeypatch.context() as patch:
        stop_at(patch, 5, KeyboardInterrupt())
        embed("out.jsonl")
    *lines, last = Path("out.jsonl.fourfold-journal").read_text().splitlines(keepends=True)
    Path("out.jsonl.fourfold-journal").write_text("".join([*lines, last.replace(old, new)]))
    assert "after 2 rows" in embed("out.jsonl").err
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_a_replaced_file_stays_private_and_a_link_to_it_stays_a_link(embed, format):
    Path("private").touch(0o600)
    os.symlink("private", name := f"out.{format}")
    assert embed(name, "--overwrite").status == 0
    assert os.path.islink(name) and len(saved(name)) == 7
    assert Path("private").stat().st_mode & 0o777 == 0o600


def test_deep_json_and_a_name_that_is_not_utf8_are_written(embed):
    deep = "[" * 600 + "]" * 600
    Path("in.jsonl").write_text(f'{{"text": "a", "deep": {deep}}}')
    for format in ("csv", "parquet"):
        assert embed(f"caf\udce9.{format}", "--quiet", source="in.jsonl").status == 0
        os.rename(f"caf\udce9.{format}", f"out.{format}")
        assert saved(f"out.{format}")[0]["deep"] == deep


def test_a_column_taken_for_want_of_another_does_not_stand_for_the_text(embed):
    Path("in.jsonl").write_text('{"id": "a1"}\n{"id": "a2", "text": "tea"}\n')
    embed("one.jsonl", "--keep-going", source="in.jsonl").fails("line 2 has a column 'text'", "--column")
    Path("in.jsonl").write_text('{"id": 1}\n{"id": 2, "text": "tea"}\n')
    embed("two.jsonl", "--keep-going", source="in.jsonl").fails("line 1: There is no column 'text'", status=3)
    assert "embedding" in saved("two.jsonl")[1]


def test_many_bad_rows_are_not_each_read_many_times():
    rows, read = [Row(str(number)) for number in range(512)], []

    def call(batch):
        read.extend(batch)
        if bad := [index for index, row in enumerate(batch) if int(row.place) % 100]:
            raise fourfold.InputError("Bad.", bad[0])
        return [{"place": row.place} for row in batch]

    bulk.attempt(rows, call, keep_going=True)
    assert [row.result.get("place", row.problem) for row in rows] == ["Bad." if n % 100 else str(n) for n in range(512)]
    assert len(read) < 10 * len(rows)


def test_deleting_an_unfinished_file_starts_again(embed, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 5, KeyboardInterrupt())
        embed("out.jsonl")
    os.unlink("out.jsonl")
    printed = embed("out.jsonl", "--json").objects
    assert [{"embedding": row["embedding"]} for row in saved("out.jsonl")] == printed and len(printed) == 7


def test_two_jobs_cannot_share_an_output(embed):
    with output.Output(Path("out.jsonl"), overwrite=False):
        embed("out.jsonl", "--overwrite").fails("Another job")


def test_nested_results_reach_parquet_when_the_first_batch_has_none(cli, loaded, tiny):
    model = tiny("bert", head="tags")
    cli("tag", model, "", "the ferry leaves Lisbon at noon", "-o", "out.parquet", "--batch-size", 1)
    empty, found = (row["spans"] for row in saved("out.parquet"))
    expected = loaded(str(model)).tag("the ferry leaves Lisbon at noon")
    assert empty == [] and expected
    assert [(span["start"], span["label"]) for span in found] == [(span.start, span.label) for span in expected]
