import csv
import json
import os
import subprocess
import sys

import pytest

import condgen
from toy import PAIRS, write_lines

CONDGEN = [sys.executable, "-m", "condgen"]


def test_generate_answers_each_line_as_it_is_typed_and_keeps_blank_lines_and_bytes_in_any_locale(trained):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*CONDGEN, "generate", trained, "--with-input"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        for typed, answer in {
            "fünf eins\n": "fünf eins\tfive one\n",
            "\nzwei drei\n": "\t\nzwei drei\ttwo three\n",
        }.items():
            process.stdin.write(typed.encode())
            process.stdin.flush()
            assert b"".join(process.stdout.readline() for _ in typed.splitlines()).decode() == answer
        assert (process.communicate()[0], process.returncode) == (b"", 0)


def test_generate_json_with_n_best(cli, trained, here):
    (row,) = map(
        json.loads,
        cli("generate", trained, "--n-best", 2, write_lines(here / "in", ["eins zwei"]), "--json").splitlines(),
    )
    assert (row["input"], row["text"], row["finished"]) == ("eins zwei", "one two", True)
    assert row["score"] == row["n_best"][0]["score"] > row["n_best"][1]["score"]


def test_huge_line_is_refused_by_number(cli, trained, here):
    error = cli("generate", trained, write_lines(here / "in", ["eins", "x" * 5_000_000]), status=2)
    assert "in:2" in error
    assert "limit of 50,000" in error


def test_score_prints_a_line_for_each_pair(cli, trained, model, here):
    sources, targets = ["eins zwei", "drei", "vier"], ["one two", "", "six"]
    lines = cli(
        "score", trained, "--source", write_lines(here / "s", sources), "--target", write_lines(here / "t", targets)
    )
    assert list(map(float, lines.split())) == pytest.approx(model.score(sources, targets), abs=1e-3)


def test_evaluate_agrees_with_generate_and_metrics(cli, trained, here):
    source, target = trained.parent / "test.source", trained.parent / "test.target"
    (here / "out").write_text(cli("generate", trained, "--split", "test", "--max-length", 4))
    expected = {"main": json.loads(cli("metrics", "out", target, "--json"))}
    assert 0 < expected["main"]["bleu"] < 100
    assert json.loads(cli("evaluate", trained, "--json", "--max-length", 4)) == expected
    named = ["--source", source, "--target", target, "--set", "search.max_length=4"]
    assert json.loads(cli("evaluate", trained, *named, "--json")) == expected
    assert "tok:13a" in cli("evaluate", trained)


def test_evaluate_groups_records_and_keeps_formulas_as_text(cli, trained, here):
    write_lines(here / "a.csv", ["de,en", "eins zwei,=cmd()", "eins zwei,one two"])
    fields = ["--source-field", "de", "--target-field", "en", "--metric", "exact_match"]
    assert cli("evaluate", trained, "a.csv", *fields, "--output", "out.csv").split() == ["exact_match", "100.00"]
    rows = list(csv.reader((here / "out.csv").read_text().splitlines()))
    assert rows == [["source", "output", "reference 1", "reference 2"], ["eins zwei", "one two", "'=cmd()", "one two"]]


def test_metrics_joins_record_files_on_a_key(cli, here):
    write_lines(here / "hyp.tsv", ["ID\toutput", "2\tB", "1\tx"])
    write_lines(here / "ref.jsonl", ['{"id": 1, "ref": "a"}', '{"id": 2, "ref": "c"}', '{"id": 2, "ref": "b"}'])
    command = [
        "metrics",
        "hyp.tsv",
        "ref.jsonl",
        "--hyp-field",
        "output",
        "--ref-field",
        "ref",
        "--metric",
        "exact_match",
    ]
    assert json.loads(cli(*command, "--key", "id", "--lowercase", "--json")) == {"exact_match": 50}
    assert json.loads(cli(*command, "--lowercase", "--json")) == {"exact_match": 50}  # both files have that id
    write_lines(here / "hyp.tsv", ["number\toutput", "2\tB", "1\tx"])
    assert "--key" in cli(*command, status=2)


def test_check_train_and_generate_from_a_record_file(cli, here):
    write_lines(here / "pairs.txt", [f"{target}\t{source}" for source, target in PAIRS[:20]])
    data = "data: {path: pairs.txt, format: tsv, header: false, source: 2, target: 1, split: {dev: 2, test: 3}}"
    write_lines(here / "task.yaml", [data, "encoder: text", "decoder: gru"])
    sizes = json.loads(cli("check", "task.yaml", "--json"))["sizes"]["tasks"]["main"]
    assert sizes["examples"] == {"train": 15, "dev": 2, "test": 3}
    assert cli("train", "task.yaml", "--out", "model", "--set", "train.steps=2") == ""
    lines = cli("generate", "model", "pairs.txt", "--with-input", "--max-length", 2).split("\n")[:-1]
    assert [line.split("\t")[0] for line in lines] == [source for source, _ in PAIRS[:20]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "none.yaml", "--out", "x"], "none.yaml does not exist"),
        (["generate", "."], "is not a model"),
        (["plugins", "lsmt"], "Did you mean 'lstm'"),
    ],
)
def test_bad_input_exits_with_two(cli, here, arguments, message):
    assert message in cli(*arguments, status=2)
    assert not list(here.iterdir())


def test_plugins_shows_options(cli):
    assert "attention: multihead  [multihead, dot, bilinear, additive, none]" in cli("plugins", "lstm")


@pytest.mark.parametrize("arguments", [[], ["plugins"], ["generate", "--help"], ["train", "--help"]])
def test_help_and_listing_do_not_import_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *CONDGEN[1:], *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "condgen.errors" in done.stderr
    assert "torch" not in done.stderr


def test_every_public_name_resolves():
    assert all(getattr(condgen, name) for name in condgen.__all__)
