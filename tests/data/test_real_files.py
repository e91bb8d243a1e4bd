"""Files as people have them, which were once misread in silence or blamed on something else."""

import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from PIL import Image

import condgen
from condgen.data.featurizers import make_tokenizer
from condgen.training.transfer import read_vectors
from condgen_image.pictures import PictureFeaturizer
from toy import PAIRS, tiny_config, write_lines


def fields(path, format, *wanted, **options):
    return [dict(record.fields) for record in condgen.read_records(path, format, wanted, **options)]


def test_karpathys_file_brings_its_splits(here):
    images = [
        {
            "filename": f"{n}.png",
            "filepath": "pictures",
            "split": split,
            "sentences": [{"raw": f"a {n}"}, {"raw": "b c"}],
        }
        for n, split in enumerate(["train", "restval", "val", "test"])
    ]
    (here / "pictures").mkdir()
    for n in range(4):
        Image.new("RGB", (8, 8)).save(f"pictures/{n}.png")
    draft = condgen.draft_config([write_lines(here / "dataset_coco.json", [json.dumps({"images": images})])])
    config = condgen.load_config(yaml.safe_load(draft), overrides={"encoder.backbone": "cnn"})
    assert condgen.load_config(config) == config
    model = condgen.prepare(config).model
    found = {split: [(e.source, e.references) for e in model.examples(split)] for split in ("train", "dev", "test")}
    rows = [(f"pictures/{n}.png", (f"a {n}", "b c")) for n in range(4)]
    assert found == {"train": rows[:2], "dev": rows[2:3], "test": rows[3:]}
    data = {"format": "karpathy", "train": {"path": "dataset_coco.json", "first": 1}, "test": None}
    splits = condgen.load_config(tiny_config(data=data)).tasks["main"].data
    assert (splits.dev.subsets, splits.dev.first, splits.test) == (["val"], None, None)


@pytest.mark.parametrize("name", ["a.avif", "a.HEIC"])
def test_init_takes_modern_photos_for_pictures(name, here):
    assert "encoder: image" in condgen.draft_config([write_lines(here / "a.csv", ["photo,text", f"{name},a dog"])])


def test_avif_and_heic_are_read(here):
    featurizer = PictureFeaturizer(PictureFeaturizer.Options(size=16))
    Image.new("RGB", (32, 32), "red").save("a.avif")
    assert featurizer.featurize(here / "a.avif")["pixels"][0, 0].tolist() == pytest.approx([255, 0, 0], abs=4)
    red = Path(__file__).with_name("red.heic")  # synthetic: 32 × 32 red pixels
    assert featurizer.featurize(red)["pixels"][0, 0].tolist() == pytest.approx([255, 0, 0], abs=4)


def test_init_reports_every_column_of_a_headless_file(here, caplog):
    path = write_lines(here / "a.tsv", ["Haus\tHaus\tN;NOM;SG", "Haus\tHäuser\tN;NOM;PL"])
    draft = condgen.draft_config([path])
    assert (yaml.safe_load(draft)["data"]["header"], '# Not used: the fields ["3"]' in draft) == (False, True)
    assert "--source-field 1 --source-field 3" in caplog.text
    both = condgen.draft_config([path], source=["1", "3"], target="2")
    assert ('source: {"1": "Haus", "3": "N;NOM;SG"}' in both, "Not used" in both) == (True, False)
    with pytest.raises(condgen.CondgenError, match="--read header=false"):
        condgen.draft_config([path], header=True)


def test_indentation_of_a_json_target_is_learnt_and_scored(here):
    rows = [json.dumps({"source": source, "target": "    " + target.split()[0]}) for source, target in PAIRS[:120]]
    data = {"train": write_lines(here / "a.jsonl", rows[10:]), "dev": write_lines(here / "b.jsonl", rows[:10])}
    config = tiny_config(data=data, decoder={"tokenizer": "subwords"}, steps=60, batch_tokens=200)
    model = condgen.train(config, "model", progress=False)
    text = model.generate(["eins zwei"])[0].text
    assert re.fullmatch(r"    \w+", text)
    indented, bare = model.score(["eins zwei"] * 2, [text, text.strip()])
    assert indented > bare


def test_a_run_that_stripped_its_targets_resumes_and_strips_them_still(here):
    def train(pad, **arguments):
        rows = [json.dumps({"source": source, "target": pad + target}) for source, target in PAIRS[:60]]
        data = {"path": write_lines(here / "a.jsonl", rows)}
        config = tiny_config(data=data, decoder={"tokenizer": "chars"}, steps=2 + len(pad))
        return condgen.train(config, "model", progress=False, **arguments)

    before = train("").examples("train")
    assert train("  ", resume=True).examples("train") == before


def test_line_break_in_a_quoted_middle_cell_of_a_tsv_file(here, caplog):
    path = write_lines(here / "a.tsv", ["id\tsource\ttarget", '1\t"two\nlines"\tx', "2\tb\ty"])
    assert [row["source"] for row in fields(path, "tsv", "source")] == ["two\nlines", "b"]
    assert not caplog.text


@pytest.mark.parametrize("line", ["{}\tA dog runs\t0.9", "{}\tpictures/of/animals/a.jpg\tA dog runs"])
def test_extra_column_of_a_flickr_file_is_no_part_of_the_caption(line, here, caplog):
    path = write_lines(here / "a.txt", [line.format(f"a.jpg#{n}") for n in range(3)])
    assert ({row["caption"] for row in fields(path, "flickr")}, "rest are not read" in caplog.text) == (
        {"A dog runs"},
        True,
    )


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "a.csv has no examples: it is empty"),
        (["source,target"], "holds only a header"),
        (["source,target", "a,", "b, "], "a.csv: every target is empty"),
    ],
)
def test_file_without_pairs_is_blamed_itself(lines, cause, here):
    path = write_lines(here / "a.csv", lines)
    for attempt in (lambda: condgen.check(tiny_config(data={"path": path})), lambda: condgen.draft_config([path])):
        with pytest.raises(condgen.CondgenError, match=cause):
            attempt()


@pytest.mark.parametrize("line", ["\xa0 path: a.csv", "  path:\xa0a.csv", "\u3000path: a.csv"])
def test_odd_space_in_yaml_is_named(line, here):
    with pytest.raises(condgen.CondgenError, match=r"a.yaml:2: .* this (no-break|ideographic) space"):
        condgen.load_config(write_lines(here / "a.yaml", ["data:", line, "  source: a", "encoder: text"]))


def test_subwords_of_9000_distinct_characters():
    texts = ["".join(map(chr, range(start, start + 30))) for start in range(0x4E00, 0x4E00 + 9000, 30)]
    (tokenizer := make_tokenizer(condgen.TokenizerOptions())).fit(texts)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts


def test_word_vector_whose_word_is_cut_inside_a_character(here, caplog):
    (here / "a.vec").write_bytes(b"3 2\neins 1 2\nH\xc3 3 4\nzwei 5 6\n")
    assert dict(read_vectors(here / "a.vec", 2, {"eins", "zwei"})) == {"eins": [1, 2], "zwei": [5, 6]}
    assert "a.vec:3: words that are not valid UTF-8 are left out: 1 in all" in caplog.text


def test_parquet_with_a_date_that_python_lacks(here):
    odd = pyarrow.array([10**15], pyarrow.timestamp("ms"))
    nested = pyarrow.StructArray.from_arrays([odd], ["at"])
    pyarrow.parquet.write_table(pyarrow.table({"source": ["a"], "at": odd, "log": nested}), "a.parquet")
    assert fields(here / "a.parquet", "parquet", "source")[0]["source"] == "a"


def test_check_shows_progress(here, capsys, monkeypatch):
    monkeypatch.setattr("time.monotonic", iter(range(0, 10**9, 20)).__next__)
    condgen.check(tiny_config(data={"train": PAIRS * 2, "dev": PAIRS[:2]}))
    assert "preparing: reading row 1,000 of the training data" in capsys.readouterr().err
