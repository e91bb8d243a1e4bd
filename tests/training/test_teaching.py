"""Training data in parts, teachers, objectives and growing vocabularies."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import condgen
from condgen.training import teachers
from condgen.training.checkpoint import read_checkpoint
from condgen_text.encoder import TextEncoder
from toy import PAIRS, same_weights, tiny_config, untrained, write_lines

DEV, NEW = PAIRS[:10], PAIRS[300:340]


def in_parts(*parts, **train):
    words = {"tokenizer": {"type": "words", "hide_rare": 0}}
    return tiny_config(data={"train": {"parts": list(parts)}, "dev": DEV}, encoder=words, **train)


def epoch(bench, number=0):
    """Each pair of an epoch, as its source's ids, its START and its target."""
    task = bench.model.task()
    reading = task.codec.sources[""].featurizer.tokenizer
    for batch in bench.batches(number):
        targets, tokens = batch.targets, batch.sources[0]["tokens"]
        for row in range(len(batch)):
            source = reading.decode(tokens[row][batch.sources[0].mask[row]][:-1].tolist())
            target = task.codec.tokenizer.decode(targets.outputs[row][targets.mask[row]][:-1].tolist())
            yield source, targets.inputs[row, 0].item() - task.codec.start, target


def labels():
    return sorted(Path(os.environ["CONDGEN_CACHE"]).glob("labels/*.jsonl"))


def test_parts_come_as_often_as_their_weights_say(here):
    write_lines(here / "a.tsv", ["source\ttarget", *map("\t".join, PAIRS[10:14])])
    bench = condgen.prepare(in_parts({"path": "a.tsv", "weight": 2}, PAIRS[20:23], {"records": NEW, "weight": 0.25}))
    first, second = (Counter((source, target) for source, _, target in epoch(bench, number)) for number in (0, 1))
    assert [first[pair] for pair in PAIRS[10:14] + PAIRS[20:23]] == [2] * 4 + [1] * 3
    assert sum(first[pair] for pair in NEW) == 10
    assert first != second


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"source": "a", "target": "b", "targets_from": "m"}, "given, and also written"),
        ({"records": ["a"], "targets_from": "m", "sources_from": "m"}, "has both"),
        ({"records": ["a"], "targets_from": {"model": "m", "beem": 2}}, r"parts\.0\.targets_from.*'beam'"),
        ({"records": ["a"], "targets_from": "nowhere"}, "nowhere is not a model"),
        ({"records": DEV, "wieght": 2}, "Did you mean 'weight'"),
    ],
)
def test_a_bad_part_is_explained(part, message):
    with pytest.raises(condgen.CondgenError, match=message):
        condgen.check(in_parts(part))


def test_a_teacher_writes_targets_but_not_for_held_out_inputs_nor_cut_off(trained, model, here, caplog):
    sources = [source for source, _ in NEW]
    write_lines(here / "more.de", [*sources, "", DEV[0][0].upper() + "!"])
    part = {"source": "more.de", "targets_from": {"model": trained, "max_length": 5}}
    bench = condgen.prepare(in_parts() | {"data": {"train": part, "dev": DEV}})
    outputs = model.generate(sources, max_length=5)
    expected = [(source, 0, each.text) for source, each in zip(sources, outputs, strict=True) if each.finished]
    assert sorted(epoch(bench)) == sorted(expected)
    assert "1 unlabelled input found in a dev or test split; the first is at" in caplog.text
    assert f"Skipped {len(sources) - len(expected)} inputs whose output was cut off" in caplog.text
    (cache,) = labels()
    assert json.loads(cache.read_text().splitlines()[0])["input"] == sources[0]


@pytest.mark.parametrize("start", [condgen.check, condgen.prepare])
def test_a_teacher_that_labels_next_to_nothing_is_refused(start, trained):
    part = {"records": [source for source, _ in NEW], "targets_from": {"model": trained, "max_length": 1}}
    with pytest.raises(condgen.CondgenError, match=r"fails on over half of its inputs.*cut off"):
        start(in_parts(PAIRS[10:20], part))


def test_distill_refuses_data_that_would_be_cut_otherwise_than_the_teachers(here):
    def write(pairs):
        return write_lines(here / "a.tsv", ["source\ttarget", *map("\t".join, pairs)])

    config = tiny_config(data={"path": write(PAIRS[:40]), "split": {"dev": 5, "test": 5}})
    condgen.prepare(config).model.save("teacher")
    with pytest.raises(condgen.CondgenError, match="rows that its teacher learnt"):
        condgen.distill("teacher", out="student", overrides={"data.split.seed": 1})
    write(PAIRS[:60])
    with pytest.raises(condgen.CondgenError, match="has changed since teacher was trained"):
        condgen.distill("teacher", out="student")


def test_back_translated_pairs_have_a_start_of_their_own(trained, tmp_path):
    reverse = [(target, source) for source, target in PAIRS]
    parts = [reverse[10:20], {"records": [source for source, _ in NEW], "sources_from": [trained, trained]}]
    config = tiny_config(data={"train": {"parts": parts}, "dev": reverse[:10]}, steps=2)
    starts = {(source, target): start for source, start, target in epoch(condgen.prepare(config))}
    assert [starts[pair] for pair in reverse[10:20]] == [0] * 10
    assert sum(starts.get(pair) == 1 for pair in reverse[300:340]) > 30
    condgen.train(config, tmp_path / "model", progress=False)
    condgen.export(tmp_path / "model", tmp_path / "copy")
    assert "/" not in (tmp_path / "copy/condgen.json").read_text()
    further = tiny_config(data={"train": reverse[10:20], "dev": reverse[:10]})["data"]
    started, saved = (
        condgen.prepare({"from": tmp_path / "copy", "data": further}).model,
        condgen.load(tmp_path / "copy"),
    )
    assert started.score(["one"], ["eins"]) == pytest.approx(saved.score(["one"], ["eins"]), abs=0.1)


def test_labelling_goes_on_after_a_kill_and_is_redone_for_another_teacher(trained, tmp_path, monkeypatch):
    teacher, generate, seen = shutil.copytree(trained, tmp_path / "teacher"), condgen.Model.generate, []
    monkeypatch.setattr(teachers, "_CHUNK", 16)
    monkeypatch.setattr(condgen.Model, "generate", lambda m, x, **k: seen.append(len(x)) or generate(m, x, **k))

    def labelled(**search):
        seen.clear()
        options = {"model": teacher, "method": "sample", "temperature": 2, **search}
        condgen.prepare(in_parts({"records": [source for source, _ in NEW], "targets_from": options}))
        return sum(seen)

    assert [labelled(), labelled()] == [40, 0]
    (cache,) = labels()
    whole = cache.read_bytes()
    cache.write_bytes(b"".join(whole.splitlines(keepends=True)[:20]) + b'{"inp')
    assert (labelled(), cache.read_bytes()) == (24, whole)
    assert labelled(top_k=3) == 40
    changed = condgen.load(teacher)
    changed.task().decoder.output.bias.data[3] += 0.01
    changed.save(teacher, overwrite=True)
    assert labelled() == 40


def test_distill_teaches_a_student_and_goes_on_where_it_stopped(trained, here, cli):
    write_lines(here / "more.de", [source for source, _ in NEW])
    small = ["--set", "train.steps=150", "--set", "train.batch_tokens=200"]
    teacher, student = json.loads(cli("distill", trained, "more.de", "--out", "student", "--json", *small))
    assert (teacher["model"], student["model"]) == ("teacher", "student")
    assert student["dev bleu"] > 80
    assert student["parameters"] <= teacher["parameters"]
    assert len(labels()) == 2
    before = condgen.load("student")
    assert "inputs/s" in cli("distill", trained, "more.de", "--out", "student", *small)
    assert same_weights(condgen.load("student"), before)


def test_log_probs_are_the_scores_with_gradients():
    model = untrained(tiny_config())
    sources, targets = zip(*PAIRS[:4], strict=True)
    log_probs = model.log_probs(sources, targets)
    assert log_probs.tolist() == pytest.approx(model.score(sources, targets))
    weight = model.task().decoder.output.bias
    (gradient,) = torch.autograd.grad(log_probs.sum(), weight)
    weight.data[3] += 1e-6
    assert (sum(model.score(sources, targets)) - log_probs.sum().item()) / 1e-6 == pytest.approx(
        gradient[3].item(), rel=1e-3
    )


def test_log_probs_of_many_targets_for_each_input_keep_their_order(monkeypatch):
    monkeypatch.setattr("condgen.model.task._SCORED_TOKENS", 8)
    model, examples = untrained(tiny_config()), [condgen.Example(source) for source, _ in PAIRS[:3]]
    sources, targets = [examples[n % 3] for n in range(12)], [target for _, target in PAIRS[::-7][:12]]
    assert model.log_probs(sources, targets).tolist() == pytest.approx(model.score(sources, targets))


def test_risk_does_not_read_its_files_again(here):
    for number in range(3):
        np.save(f"{number}.npy", np.full((2, 3), number))

    class Remove(condgen.Callback):
        def on_update(self, update):
            for name in ("0.npy", "1.npy"):
                Path(name).unlink(missing_ok=True)

    data = {"train": [("0.npy", "one"), ("1.npy", "two")], "dev": [("2.npy", "two")]}
    config = tiny_config(data=data, steps=3, objective="risk") | {"encoder": "frames", "metrics": "chrf"}
    plugins = [Path(__file__).parents[2] / "examples/frames.py"]
    condgen.train(config, "run", plugins=plugins, callbacks=[Remove()], progress=False)
    assert read_checkpoint(here / "run/checkpoint.safetensors")[0].step == 3


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_risk_optimizes_any_metric_and_resumes_exactly(higher_is_better, tmp_path):
    class Sixes(condgen.Metric):
        def statistics(self, samples):
            return [(sample.output.split().count("six"), len(sample.output.split()) + 1) for sample in samples]

    Sixes.higher_is_better = higher_is_better
    condgen.register("sixes")(Sixes)
    config = tiny_config(objective="risk", learning_rate=0.03, warmup=0, decay=0, batch_tokens=50) | {
        "metrics": "sixes"
    }

    def train(out, steps):
        return condgen.train(config, tmp_path / out, overrides={"train.steps": steps}, resume=True, progress=False)

    def share(model):
        return model.evaluate(*zip(*NEW, strict=True), method="sample", seed=0).scores["sixes"]

    before, after = share(condgen.prepare(config).model), share(train("whole", 12))
    assert after > 2 * before if higher_is_better else after < before / 2
    train("cut", 5)
    train("cut", 12)
    cut, whole = (read_checkpoint(tmp_path / out / "checkpoint.safetensors")[1]["weights"] for out in ("cut", "whole"))
    torch.testing.assert_close(cut, whole, atol=0, rtol=0)


def test_an_objective_that_samples_in_bf16_still_trains_every_weight(tmp_path):
    config = tiny_config(objective="risk", precision="auto", weight_decay=0) | {"metrics": "chrf"}
    before = condgen.prepare(config).model.network.weights()
    after = condgen.train(config, tmp_path, overrides={"train.steps": 1}, progress=False).network.weights()
    assert [name for name in before if before[name].equal(after[name])] == []


def test_the_preference_example_is_short_and_learns(tmp_path):
    example = Path(__file__).parents[2] / "examples/preference.py"
    assert len(example.read_text().splitlines()) <= 40
    config = tiny_config(objective="preference", learning_rate=0.02, warmup=0, steps=40, batch_tokens=100)
    before = condgen.prepare(config, plugins=[example]).model.evaluate(split="dev").scores["chrf"]
    assert condgen.train(config, tmp_path, progress=False).evaluate(split="dev").scores["chrf"] > before + 20


@pytest.mark.parametrize("tokenizer", ["chars", "words"])
def test_a_vocabulary_grows_and_keeps_what_it_knew(tokenizer, tmp_path):
    halves = {"encoder": {"tokenizer": tokenizer}, "decoder": {"tokenizer": tokenizer, "tie_embeddings": False}}
    old = condgen.train(tiny_config(steps=2, **halves), tmp_path / "old", progress=False)
    data = {"train": [("naçion", "nação")] * 4, "dev": [("naçion", "nação")], "drop_overlap": False}
    config = {"from": tmp_path / "old", "data": data, "train": {"steps": 40, "warmup": 0}}
    grown = condgen.prepare(config).model.network.weights()
    for name, weight in old.network.weights().items():
        starts = int(name.startswith("decoder") and len(grown[name]) != len(weight))
        assert grown[name][: len(weight) - starts].equal(weight[: len(weight) - starts]), name
        assert not starts or grown[name][-1].equal(weight[-1]), name
    condgen.train(config, tmp_path / "new", progress=False)
    new = condgen.load(tmp_path / "new")
    assert new.generate(["naçion"])[0].text == new.generate(["naçion"], ensemble=[old])[0].text == "nação"
    assert "ç" not in old.generate(["naçion"], ensemble=[new])[0].text
    fixed = condgen.prepare(config, overrides={"train.grow_vocabulary": False}).model
    assert fixed.task().codec.tokenizer.tokens == old.task().codec.tokenizer.tokens


def test_a_plugin_whose_weights_cannot_follow_keeps_its_vocabulary(tmp_path):
    @condgen.register("spare_row")
    class SpareRow(TextEncoder):
        def __init__(self, options, inputs):
            super().__init__(options, inputs)
            self.embedding = torch.nn.Embedding(inputs.vocabulary_size + 1, 16)

    old = condgen.train(tiny_config(steps=0, encoder={"type": "spare_row"}), tmp_path, progress=False).task()
    new = condgen.prepare({"from": tmp_path, "data": {"train": [("sieben", "seven")], "dev": DEV}}).model.task()
    assert new.encoders[0].embedding.weight.equal(old.encoders[0].embedding.weight)
    assert "seven" in new.codec.tokenizer.tokens


def test_files_are_held_out_by_what_they_are_and_not_by_their_names(here, caplog):
    for name in ("train/0.npy", "train/1.npy", "dev/0.npy", "dev/1.npy"):
        (here / name).parent.mkdir(exist_ok=True)
        np.save(name, np.ones((2, 3)))
    (here / "dev/damaged.npy").write_text("?")
    data = {split: {"records": [("0.npy", "one"), ("1.npy", "two")], "root": split} for split in ("train", "dev")}
    config = tiny_config(data=data, steps=60, warmup=0) | {"encoder": "frames"}
    plugins = [Path(__file__).parents[2] / "examples/frames.py"]
    condgen.train(config, "teacher", plugins=plugins, progress=False)
    assert "Left out" not in caplog.text
    names = ["dev/0.npy", "dev/damaged.npy", "train/0.npy"]
    data |= {
        "train": {"records": [str(here / name) for name in names], "targets_from": "teacher"},
        "skip_unreadable": True,
    }
    assert sum(map(len, condgen.prepare(config | {"data": data}).batches())) == 1
    assert "1 unlabelled input found in a dev" in caplog.text
    assert "1 input that the teacher cannot read" in caplog.text


def test_a_count_based_decoder_keeps_its_vocabulary_and_the_unknown_is_reported(tmp_path, caplog):
    decoder = {"type": "trigram", "tokenizer": "words"}
    condgen.train({"data": {"train": PAIRS}, "encoder": "none", "decoder": decoder}, tmp_path, progress=False)
    condgen.check({"from": tmp_path, "data": {"train": ["one seven", "two"], "dev": ["one"]}})
    assert "1 target tokens of the training data (20.00%) are unknown" in caplog.text


@pytest.mark.parametrize("is_as_good", [True, False])
def test_many_inputs_are_labelled_by_the_graph_if_it_keeps_the_dev_score(is_as_good, trained, model, monkeypatch):
    generate, by_graph, sources = condgen.Model.generate, [], [source for source, _ in NEW]

    def spy(self, inputs, **search):
        outputs, is_graph = generate(self, inputs, **search), self.folder not in (None, trained)
        by_graph.extend([is_graph] * (len(inputs) == len(sources)))
        return outputs[::-1] if is_graph and not is_as_good else outputs

    expected = [(source, 0, output.text) for source, output in zip(sources, model.generate(sources), strict=True)]
    monkeypatch.setattr(teachers, "_WORTH_A_GRAPH", len(sources))
    monkeypatch.setattr("condgen.exporting.choice.FEWEST_ROWS", 20)
    monkeypatch.setattr(condgen.Model, "generate", spy)
    part = {"records": sources, "targets_from": {"model": trained, "precision": "auto"}}
    bench = condgen.prepare(in_parts() | {"data": {"train": part, "dev": DEV}})
    assert by_graph == [is_as_good]
    assert len(set(epoch(bench)) & set(expected)) >= len(sources) - 2


def test_a_dev_split_that_is_cut_from_the_teachers_own_inputs_is_no_cause_for_a_warning(trained, here, caplog):
    write_lines(here / "pairs.csv", ["source,target", *map(",".join, NEW)])
    parts = [{"path": "pairs.csv"}, {"path": "pairs.csv", "targets_from": trained}]
    bench = condgen.prepare(in_parts() | {"data": {"train": {"parts": parts}}})
    held_out = {example.source for example in bench.model.examples("dev")}
    assert held_out and not held_out & {source for source, *_ in epoch(bench)}
    assert "unlabelled input" not in caplog.text
