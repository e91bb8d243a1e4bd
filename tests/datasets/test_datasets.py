import errno
import gzip
import hashlib
import http.server
import json
import ntpath
import os
import shutil
import tempfile
import threading
import zipfile
from functools import partial
from pathlib import Path

import jsonschema
import pytest
import yaml
from PIL import Image

import condgen
from condgen.datasets import corpora
from toy import PAIRS, STORED, write_lines

CONFIGS = Path(__file__).parents[2] / "configs"
TABLE = "mr,ref\n" + "".join(f'"name[N{n}], food[Thai]",N{n} has Thai food\n' for n in range(20))
PUBLISHED = {  # synthetic, in the formats of SNIPS and ViGGO
    "train/seq.in": "play  low tide by zoë \nplay one or two\nrate it\nstop\n",
    "train/seq.out": "O B-track I-track O B-artist \nO B-track O B-track\nO O\nO\n",
    "train/label": "Play\nPlay\nRate\nStop\n",
    "dev/seq.in": "rate  it\nplay six or ten\n",
    "dev/seq.out": "O O\nO B-track O B-track\n",
    "dev/label": "Rate\nPlay\n",
    "test/seq.in": "stop\n",
    "test/seq.out": "O\n",
    "test/label": "Stop\n",
    "train.csv": '\ufeffmr,ref\n"inform(name[A, B (2)], release_year[1999], platforms[Xbox, PC], on_steam[no])",Hi\n',
    "valid.csv": "mr,ref\nrequest_attribute(genres[]),Which?\n",
    "test.csv": 'mr,ref\nconfirm(name[2048]),"So, 2048?"\n',
}


class Host(http.server.SimpleHTTPRequestHandler):
    """Refuses the user agent of requests, and fails the first request for each file."""

    def do_GET(self):
        is_first = self.path not in self.server.asked
        self.server.asked.add(self.path)
        if is_first or not self.headers["User-Agent"].startswith("condgen/"):
            return self.send_error(503 if is_first else 406)
        return super().do_GET()


@pytest.fixture
def mirror(here, monkeypatch):
    """A local server with synthetic files, which the catalogue is made to expect."""
    (here / "site").mkdir()
    known = corpora.list_corpora()
    for name, file in known["e2e"].files.items():
        (here / "site" / file.url_path).write_text(TABLE)
        known["e2e"].files[name] = file.model_copy(update={"sha256": hashlib.sha256(TABLE.encode()).hexdigest()})
    for language in ("kor", "fra"):
        with zipfile.ZipFile(here / f"site/{language}-eng.zip", "w") as archive:
            archive.writestr(f"{language}.txt", f"Hi\t{language}\n")
    with zipfile.ZipFile(here / "site" / (files := known["an4"].files)["wav"].url_path, "w") as archive:
        for name, file in files.items():
            archive.writestr(file.member + "a/b.wav" * (name == "wav"), name)
            files[name] = file.model_copy(update={"sha256": None})
    for name, text in PUBLISHED.items():
        (here / "site" / name).parent.mkdir(exist_ok=True)
        (here / "site" / name).write_text(text, encoding="utf-8")
    monkeypatch.setattr("time.sleep", lambda _: None)  # between retries
    monkeypatch.setattr(corpora, "list_corpora", lambda: known)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Host, directory=here / "site")) as server:
        server.asked = set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("local", [False, True])
def test_corpus_arrives_with_a_recipe_that_is_ready(mirror, here, cli, local):
    source = "site" if local else mirror
    assert cli("data", "get", "e2e", "--from", source).startswith("condgen train data/e2e.yaml --out runs/e2e\n")
    assert (
        condgen.check("data/e2e.yaml", overrides={"encoder.substitute": [], "data.drop_overlap": False})["sizes"][
            "tasks"
        ]["main"]["examples"]["train"]
        == 20
    )
    cli("data", "get", "tatoeba", "--from", source)
    assert gzip.decompress((here / "data/tatoeba/fra.txt.gz").read_bytes()) == b"Hi\tfra\n"
    cli("data", "get", "an4", "--from", source)
    assert (here / "data/an4/wav/a/b.wav").read_text() == "wav"
    assert condgen.load_config("data/an4-record.yaml").tasks["main"].data.split_files[0].format == "counted_words"


@pytest.mark.parametrize("local", [False, True])
def test_snips_and_viggo_are_made_into_records(mirror, here, cli, local):
    def rows(file):
        return [tuple(json.loads(line).values()) for line in gzip.decompress((here / file).read_bytes()).splitlines()]

    for name in ("snips", "viggo"):
        assert f"train data/{name}.yaml" in cli("data", "get", name, "--from", "site" if local else mirror)
        cli("data", "get", name, "--from", "data", "--out", "copy")
        assert rows(f"copy/{name}/test.jsonl.gz") == rows(f"data/{name}/test.jsonl.gz")
    command = {"intent": "Play", "track": "low tide", "artist": "zoë"}
    assert rows("data/snips/train.jsonl.gz") == [("play low tide by zoë", command)]
    assert rows("data/snips/dev.jsonl.gz")[1] == ("play six or ten", {"intent": "Play", "track": "six"})
    game = {"name": "A, B (2)", "release_year": 1999, "platforms": ["PC", "Xbox"], "on_steam": False}
    assert [rows(f"data/viggo/{split}.jsonl.gz") for split in ("train", "dev", "test")] == [
        [("Hi", {"act": "inform", **game})],
        [("Which?", {"act": "request_attribute", "genres": None})],
        [("So, 2048?", {"act": "confirm", "name": "2048"})],
    ]


@pytest.mark.parametrize(("name", "file"), [("snips", "train/label"), ("viggo", "train.csv")])
def test_file_that_is_not_as_published_is_not_converted(mirror, here, cli, name, file):
    (here / "site" / file).write_text("<html>\nNot found\n")
    assert "not as published" in cli("data", "get", name, "--from", "site", status=2)
    assert not (here / "data").exists()


def test_recipe_for_several_corpora_comes_with_the_last_of_them(mirror, here, cli):
    assert "multitask" not in cli("data", "get", "e2e", "--from", "site")
    for name in ("multi30k", "reuters", "flickr8k"):
        (here / "data" / name).mkdir()
    assert "train data/multitask.yaml" in cli("data", "get", "e2e", "--from", "site")


def test_changed_or_missing_download_is_refused_and_an_edited_recipe_is_kept(mirror, here, cli):
    cli("data", "get", "e2e", "--from", mirror)
    (here / "data/e2e.yaml").write_text("mine")
    (here / "site/devset.csv").write_text("other")
    cli("data", "get", "e2e", "--from", mirror)
    assert (here / "data/e2e.yaml").read_text() == "mine"
    assert "checksum differs" in cli("data", "get", "e2e", "--from", mirror, "--out", "again", status=2)
    assert not (here / "again/e2e/devset.csv.gz").exists()
    assert "could not be fetched" in cli("data", "get", "multi30k", "--from", mirror, status=2)


def test_download_to_a_full_disk_names_the_folder(mirror, cli, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("pooch.Pooch.fetch", lambda *_, **__: full())
    assert f"could not be saved in {tempfile.gettempdir()}" in cli("data", "get", "e2e", "--from", mirror, status=2)


def test_list_and_corpora_that_cannot_be_fetched(here, cli):
    assert "Licence: CC BY-SA 4.0" in cli("data", "list")
    assert "subfolder images" in cli("data", "get", "flickr8k", "--out", "data", status=2)


def test_each_corpus_lists_every_recipe_that_reads_it():
    recipes = {path.stem: path.read_text(encoding="utf-8") for path in CONFIGS.glob("*.yaml")}
    for name, corpus in condgen.list_corpora().items():
        assert set(corpus.recipes) == {stem for stem, text in recipes.items() if f"DATA}}/{name}/" in text}


@pytest.mark.parametrize(
    ("files", "encoder", "first"),
    [
        ({"val.de": "a\n", "val.en": "b\n", "train.de": 0, "train.en": 1}, "text", PAIRS[0]),
        (
            {"pairs.txt": "".join(f"{s}.\t{t}.\n" for s, t in PAIRS[:40])},
            "text",
            tuple(side + "." for side in PAIRS[0]),
        ),
        ({"e2e.csv": TABLE}, "table", ("name[N0], food[Thai]", "N0 has Thai food")),
        (
            {"a.csv": "id;Summary;no;on\n" + "".join(f"{n};t{n};{n};x\n" for n in range(20))},
            "table",
            ({"no": "0", "on": "x"}, "t0"),
        ),
        (
            {"a.jsonl": "".join(json.dumps({"file": f"{n}.png", "text": f"t{n}"}) + "\n" for n in range(20))},
            "image",
            ("0.png", "t0"),
        ),
        ({"plain.txt": 1}, None, (None, PAIRS[0][1])),
    ],
)
def test_init_writes_a_file_that_is_ready_to_train(files, encoder, first, here, cli):
    for name, text in files.items():
        write_lines(here / name, [pair[text] for pair in PAIRS[:40]] if isinstance(text, int) else text.splitlines())
    for number in range(20):
        Image.new("RGB", (8, 8)).save(f"{number}.png")
    cli("init", *files)
    assert f"source: {json.dumps(first[0], ensure_ascii=False)}\n#   target: {json.dumps(first[1])}" in (
        here / "task.yaml"
    ).read_text(encoding="utf-8")
    assert condgen.check("task.yaml")["config"]["encoders"].get("main", {}).get("type") == encoder
    assert "task.yaml exists" in cli("init", *files, status=2)


def test_schema_accepts_every_recipe_and_knows_plugins(cli):
    plugins = (f"--plugin={CONFIGS.parent}/examples/{name}.py" for name in ("frames", "counted_words"))
    schema = json.loads(cli("schema", *plugins))
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for path in CONFIGS.glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text(encoding="utf-8")))
    assert validator.is_valid(
        {"encoder": {"type": "frames", "stride": 2}, "decoder": {"type": "gru", "tokenizer": "words"}}
    )
    for wrong in ({"encoder": {"type": "frames", "cell": "gru"}}, {"train": {"epocs": 1}}, {"metrics": ["blue"]}):
        assert not validator.is_valid(wrong)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_recipe_loads_and_reads_only_files_that_data_get_lays_out(path, monkeypatch, tmp_path):
    monkeypatch.setenv("CONDGEN_DATA", os.fspath(tmp_path))
    known = {tmp_path / name / file for name, corpus in condgen.list_corpora().items() for file in corpus.files}
    if path.stem == "flickr8k-risk":  # it starts from a model beside its own folder
        shutil.copytree(STORED / "image", tmp_path / "runs/flickr8k")
        path = shutil.copytree(CONFIGS, tmp_path / "configs") / path.name
    assert {file for task in condgen.load_config(path).tasks.values() for file in task.data.files()} <= known


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("a.csv", "id,Text of the news article,Summary\n1,a b,c", {"source": "Text of the news article"}),
        ("a.csv", ",Unnamed: 0,text,summary\n0,0,a b,c", {"source": "text", "target": "summary"}),
        ("a.csv", "Customer's question,Agent's answer\na,b", {"source": "Customer's question"}),
        ("a.csv", "हिंदी,english\nक,a", {"source": "हिंदी", "target": "english"}),
        ("a.csv", "team,win %,2023,summary\nx,1,2,y", {"source": ["team", "win %", "2023"]}),
        ("a.csv", "german,ref1,ref2\na,b,c", {"source": "german", "target": ["ref1", "ref2"]}),
        ("a.csv", "image,comment_number,caption\na.jpg,0,b", {"format": "flickr"}),
        ("a.csv", "photo,number,caption\na.jpg,0,b", {"source": "photo"}),
        ("a.jsonl", '{"article": "a", "highlights": "b", "id": "c"}', {"source": "article", "target": "highlights"}),
        ("a.txt", "a.jpg#0\tA dog", {"format": "flickr"}),
        ("captions.txt", "image,caption\na.jpg,A dog", {"format": "flickr"}),
        (
            "a.jsonl",
            '{"home_line": 1, "vis_line": 2, "box_score": 3, "summary": "a", "b": "a"}',
            {"format": "rotowire"},
        ),
        (
            "a.json",
            '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "a"}]}',
            {"format": "coco"},
        ),
    ],
)
def test_init_finds_the_fields(name, text, keys, here):
    data = yaml.safe_load(condgen.draft_config([write_lines(here / name, text.splitlines())]))["data"]
    assert keys.items() <= data.items()
    assert "header" not in data


def test_init_names_data_on_another_drive_in_full(here, monkeypatch):
    path = write_lines(here / "a.csv", ["source,target", "a,b"])
    monkeypatch.setattr("os.path.relpath", lambda *_: ntpath.relpath("D:/a.csv", "C:/work"))
    assert yaml.safe_load(condgen.draft_config([path]))["data"]["train"] == path.as_posix()


def test_init_announces_a_doubtful_header(here, caplog):
    condgen.draft_config([write_lines(here / "a.tsv", ["Haus\thouse", "Hund\tdog"])])
    assert "--read header=false" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ["dev/data.csv", "test/data.csv", "train/data.csv"],
        ["festival_val.csv", "festival_test.csv", "latest.csv"],
        ["valid.txt", "test.txt", "train.txt"],
    ],
)
def test_init_finds_the_splits(names, here):
    for name in names:
        (here / name).parent.mkdir(exist_ok=True)
        write_lines(here / name, ["source,target", "a,b"])
    data = yaml.safe_load(condgen.draft_config(names))["data"]
    assert all(name in str(data[split]) for name, split in zip(names, ["dev", "test", "train"], strict=True))
