import gzip
import json
import random
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest

import condgen
from condgen.registry import registry
from toy import PAIRS, WORDS, same_weights, tiny_config, write_lines

EXAMPLES = Path(__file__).parent.parent / "examples"


def component(file, kind, name):
    registry.load_plugins([EXAMPLES / file])
    return registry.find(kind, name).load()


def test_frames_learn_to_transcribe_npy_files(here, cli):
    rng = np.random.default_rng(0)
    for number, (source, _) in enumerate(PAIRS[:150]):
        sounds = np.eye(6)[[list(WORDS).index(word) for word in source.split()]].repeat(2, 0)
        np.save(f"{number}.npy", sounds + rng.normal(0, 0.05, sounds.shape))
    write_lines(here / "clips.tsv", ["source\ttarget", *(f"{n}.npy\t{t}" for n, (_, t) in enumerate(PAIRS[:150]))])
    config = tiny_config(data={"path": "clips.tsv"}, width=48, steps=200, batch_tokens=200, dropout=0)
    config |= {"plugins": [EXAMPLES / "frames.py"], "encoder": {"type": "frames", "hidden": 48}, "metrics": ["wer"]}
    assert condgen.train(config, "model", progress=False).evaluate(split="dev").scores["wer"] < 15
    assert cli("generate", "model", "3.npy", "--plugin", EXAMPLES / "frames.py") == PAIRS[3][1] + "\n"
    condgen.testing.check(component("frames.py", "encoder", "frames"), ["0.npy", np.ones((3, 6)), np.ones((8, 6))])


def test_graph_encoder_reads_edges_and_its_loss_is_weighted_and_logged(here):
    rng, rows = random.Random(0), []
    for _ in range(300):
        nodes, edge = rng.sample("abcdef", 3), rng.sample(range(3), 2)
        rows.append({"nodes": nodes, "edges": [edge], "text": f"{nodes[edge[0]]} likes {nodes[edge[1]]}"})
    write_lines(here / "graphs.jsonl", map(json.dumps, rows))
    config = tiny_config(
        data={"path": "graphs.jsonl", "source": ["nodes", "edges"], "target": "text"}, width=32, steps=100
    )
    config |= {
        "plugins": [EXAMPLES / "graph.py"],
        "encoder": {"type": "graph", "hidden": 32},
        "metrics": ["exact_match"],
    }
    links = {}
    for weight in (0, 0.5):
        model = condgen.train(config | {"losses": {"links": weight}}, str(weight), progress=False)
        lines = map(json.loads, (here / f"{weight}/log.jsonl").read_text().splitlines())
        links[weight] = [line["auxiliary"]["links"] for line in lines if line["event"] == "train"][-1]
    assert links[0.5] < links[0] / 3
    assert model.evaluate(split="dev").scores["exact_match"] > 90
    condgen.testing.check(component("graph.py", "encoder", "graph"), [rows[0], {"nodes": list("abcde"), "edges": []}])


def test_package_with_a_tokenizer_and_an_optimizer_trains_resumes_and_searches(here, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "package")
    project = tomllib.loads((EXAMPLES / "package/pyproject.toml").read_text())["project"]
    registry.load_plugins(project["entry-points"]["condgen"].values())
    for kind, name in (("tokenizer", "bytes"), ("optimizer", "lion")):
        condgen.testing.check(registry.find(kind, name).load())
    pairs = [(word, f"{word} ✓") for word in WORDS]
    config = tiny_config(
        data={"train": pairs, "dev": pairs, "drop_overlap": False},
        width=32,
        decoder={"tokenizer": "bytes"},
        optimizer={"type": "lion", "betas": [0.8, 0.9]},
        learning_rate=0.01,
        dropout=0,
        decay=0,
    )
    condgen.train(config, "cut", overrides={"train.steps": 40}, progress=False)
    cut, whole = (
        condgen.train(config, out, overrides={"train.steps": 100}, resume=True, progress=False)
        for out in ("cut", "all")
    )
    assert same_weights(cut, whole)
    model = condgen.load("cut")
    assert [output.text for output in model.generate(WORDS.keys())] == [target for _, target in pairs]
    assert model.generate(["eins"], require=["fünf"], ban=["eins"])[0].text.split().count("fünf") == 1


def test_reader_and_metric(here):
    write_lines(here / "pairs.arrows", [f"{source} => {target}" for source, target in PAIRS[:20]])
    plugins = [EXAMPLES / "arrows.py", EXAMPLES / "length_ratio.py"]
    model = condgen.prepare(
        tiny_config(data={"train": "pairs.arrows", "dev": "pairs.arrows", "drop_overlap": False}), plugins=plugins
    ).model
    assert [(row.source, *row.references) for row in model.examples("dev")] == PAIRS[:20]
    assert condgen.compute_metrics(["a b", "c"], ["a b c", "d"], ["length_ratio"]) == {"length_ratio": 75}


def test_study_tells_a_trained_design_from_an_untrained_one(here):
    for split, pairs in {"train": PAIRS[4:120], "val": PAIRS[:4], "test_2016_flickr": PAIRS[:4]}.items():
        for language, side in {"de": 0, "fr": 0, "en": 1}.items():
            (here / f"{split}.{language}.gz").write_bytes(gzip.compress("\n".join(p[side] for p in pairs).encode()))
    script = runpy.run_path(str(EXAMPLES / "low_resource.py"))
    designs = script["configs"](here, few=10)
    small = tiny_config(width=32, dropout=0)
    for name, steps in {"alone": 1, "together": 150}.items():
        designs[name] |= {"encoders": {"source": small["encoder"]}, "decoders": {"english": small["decoder"]}}
        designs[name]["train"] = small["train"] | {"steps": steps}
    alone, together = script["study"](designs, here / "out", seeds=(1,))
    assert (alone.system, alone.p, together.system) == ("alone", None, "together")
    assert alone.score < 20
    assert together.score > alone.score + 30
    # Of the 16 ways to swap the outputs of 4 examples, only none and all keep the scores this far apart.
    assert together.p == pytest.approx(2 / 16, abs=0.03)
