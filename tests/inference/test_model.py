import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest
import torch

import condgen
from condgen.inference.backend import Backend
from condgen.inference.results import EMPTY
from condgen_rnn.decoder import LstmDecoder
from toy import PAIRS, STORED, tiny_config, untrained, write_lines

SOURCES = [source for source, _ in PAIRS[:60]]


def test_model_has_learnt_the_language(model):
    assert model.evaluate(metrics=["exact_match"]).scores["exact_match"] >= 90


def test_outputs_keep_their_order_whatever_the_batches(model):
    together = model.generate(SOURCES)
    for others in (model.generate(SOURCES, batch_size=1), model.generate(SOURCES[::-1])[::-1]):
        assert [each.text for each in others] == [each.text for each in together]
    assert model.score(SOURCES, together) == pytest.approx([each.log_prob for each in together], abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("eins"), "Put it in brackets"),
        (lambda model: model.generate(["eins"], beem=3), "Did you mean 'beam'"),
        (lambda model: model.generate(["eins"], beam=2, n_best=3), "Widen the beam"),
        (lambda model: model.generate(["eins", {"a": 1}]), "input 2: expected text"),
        (lambda model: model.generate(["eins"], task="other"), "no task 'other'"),
        (lambda model: model.score(["eins"], []), "1 sources but 0 targets"),
    ],
)
def test_bad_call_says_what_to_do(model, call, message):
    with pytest.raises(condgen.CondgenError, match=message):
        call(model)


def test_moved_folder_generates_without_its_training_state(trained, model, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "moved", ignore=shutil.ignore_patterns("checkpoint*", "log*"))
    before = torch.get_rng_state()
    assert condgen.load(moved, device="cpu").generate(SOURCES) == model.generate(SOURCES)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["condgen.json", "weights.safetensors", "decoder.main.tokens.json"])
def test_damaged_file_is_named(trained, tmp_path, name):
    path = shutil.copytree(trained, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(condgen.CondgenError, match=f"{name} is damaged"):
        condgen.load(path.parent)


def test_newer_format_is_refused_and_plugins_named_in_a_folder_are_never_run(trained, tmp_path):
    path = shutil.copytree(trained, tmp_path / "copy") / "condgen.json"
    (tmp_path / "trap.py").write_text("raise SystemExit('it ran')")
    manifest = json.loads(path.read_text(encoding="utf-8"))
    manifest["config"]["plugins"] = [str(tmp_path / "trap.py")]
    path.write_text(json.dumps(manifest))
    assert condgen.load(path.parent).generate(["eins zwei"])[0].finished
    path.write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(condgen.CondgenError, match=r"format 99.*Upgrade"):
        condgen.load(path.parent)


def test_split_is_not_cut_again_from_changed_data(here):
    rows = [f"{source}\t{target}" for source, target in PAIRS[:60]]
    config = tiny_config(
        data={"path": write_lines(here / "a.tsv", ["source\ttarget", *rows]), "split": {"test": 9}}, steps=1
    )
    held_out = condgen.train(config, "model", progress=False).examples("test")
    write_lines(here / "a.tsv", ["source\ttarget", *rows[::-1]])
    assert {each.source for each in condgen.load("model").examples("test")} == {each.source for each in held_out}
    write_lines(here / "a.tsv", ["source\ttarget", *rows[:30]])
    with pytest.raises(condgen.CondgenError, match="has changed since training"):
        condgen.load("model").examples("test")


def test_only_search_data_and_metrics_of_a_saved_model_can_be_set(trained, here, cli):
    write_lines(here / "new.csv", ["source,target", "eins,one"])
    assert [each.source for each in condgen.load(trained, overrides={"data.test": "new.csv"}).examples("test")] == [
        "eins"
    ]
    assert "cannot be changed" in cli("evaluate", trained, "--set", "decoder.hidden=8", status=2)
    assert "an input" in cli("evaluate", trained, "--output", trained.parent / "test.target", status=2)


def test_decomposed_text_is_the_same_text(model, here):
    (here / "a.jsonl").write_text('{"source": "fu\\u0308nf eins"}')
    outputs = model.generate(["fu\u0308nf eins", *model.read("a.jsonl")])
    assert [output.text for output in outputs] == ["five one"] * 2


def test_examples_without_a_reference_are_announced(model, caplog):
    model.evaluate(["eins", "zwei"], ["one", ""])
    assert "leave out 1 of the examples" in caplog.text


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_everything_works_whatever_the_callers_gradient_mode(mode, trained, model, tmp_path):
    expected = model.generate(SOURCES[:3])
    with mode():
        loaded = condgen.load(trained, device="cpu")
        assert loaded.generate(SOURCES[:3]) == pickle.loads(pickle.dumps(model)).generate(SOURCES[:3]) == expected
        inside = condgen.train(tiny_config(steps=2), tmp_path / "a", progress=False)
    assert loaded.generate(SOURCES[:3]) == expected
    assert inside.generate(["eins"]) == condgen.train(tiny_config(steps=2), tmp_path / "b").generate(["eins"])


def test_a_model_that_has_searched_goes_to_other_processes(model):
    model.generate(["eins"], ban=["two"], require=["one"])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(model.generate, [SOURCES[:2]]) == [model.generate(SOURCES[:2])]


class Wrapped(NamedTuple):
    inner: object
    steps: torch.Tensor


@dataclass(frozen=True)
class TimeMajor(condgen.State):
    history: torch.Tensor  # [T, B, K]

    def select(self, survivors):
        own = super().select(survivors)
        return TimeMajor(own.fixed, own.moving, survivors.take(self.history.movedim(0, 2)).movedim(2, 0))


def test_named_tuples_and_state_subclasses_survive_a_search_and_an_ensemble():
    @condgen.register("own_state")
    class OwnState(LstmDecoder):
        def step(self, tokens, state):
            is_first = not isinstance(state.moving, Wrapped)
            step = super().step(tokens, state if is_first else condgen.State(state.fixed, state.moving.inner))
            history = tokens[None] if is_first else torch.cat([state.history, tokens[None]])
            own = TimeMajor(step.state.fixed, Wrapped(step.state.moving, tokens), history)
            return condgen.Step(step.log_probs, own)

    plain, own = (untrained(tiny_config(decoder={"type": name})) for name in ("lstm", "own_state"))
    expected = [each.tokens for each in plain.generate(SOURCES[:4])]
    for search in ({}, {"ensemble": [own]}):
        assert [each.tokens for each in own.generate(SOURCES[:4], **search)] == expected


@pytest.mark.parametrize("setting", [{"fusion_weight": 0.3}, {"reverse_weight": 1}, {"max_nodes": 9}])
def test_a_setting_without_its_feature_is_announced_once(setting, trained, caplog):
    model = condgen.load(trained)
    model.evaluate(["eins"], ["one"], search_errors=True, max_nodes=9)
    assert not caplog.text
    for _ in range(2):
        model.generate(["eins"], **setting)
    assert caplog.text.count(f"{next(iter(setting))} has no effect without") == 1


def test_mbr_over_a_beam_is_not_outvoted_by_improbable_candidates(model):
    scores = [model.evaluate(metrics=["exact_match"], **search).scores for search in ({}, {"mbr": "chrf"})]
    assert scores[1]["exact_match"] >= scores[0]["exact_match"] >= 90


def test_scoring_token_by_token_equals_scoring_at_once(model, monkeypatch):
    targets = [target for _, target in PAIRS[1:61]]
    at_once = model.score(SOURCES, targets)
    monkeypatch.setattr("condgen.inference.score._MAX_CELLS", 0)
    monkeypatch.delattr(condgen.Task, "score")
    assert model.score(SOURCES, targets) == pytest.approx(at_once, abs=1e-3)


def test_a_long_pair_is_scored_without_its_whole_attention_matrix(model):
    with torch.profiler.profile(profile_memory=True) as profile, pytest.MonkeyPatch.context() as patch:
        patch.setattr("condgen.inference.score._MAX_CELLS", 200**2)
        model.score(["eins " * 1000], ["one " * 200])
    allocations = [event.nbytes() for event in profile.profiler.kineto_results.events()]
    assert 4 * 1000 < max(allocations) < 4 * 1000 * 200 * 4


def test_an_evaluation_prints_as_its_scores(model):
    assert repr(model.evaluate(["eins zwei"], ["one two"], metrics=["chrf"])) == (
        "<condgen.Evaluation of 1 examples: chrf 100.00>"
    )


def test_reading_and_featurizing_data_import_no_torch():
    program = "import sys, condgen.data.corpus, condgen.data.featurizers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_the_length_limit_may_follow_the_input(model):
    def never_stop(scores, hypotheses):
        return scores.index_fill(2, torch.tensor([1]), -1e3)

    found = model.generate(["eins", "eins zwei drei"], max_length_ratio=3, beam=1, rule=never_stop)
    assert [len(each.tokens) for each in found] == [3 * 2 + 5, 3 * 4 + 5]


def test_a_backend_that_only_searches_refuses_all_else(model):
    class Shouting(Backend):
        config, codec, describe = model.config, model.codec, lambda self: "shouts"

        def searcher(self, settings):
            return lambda examples, _: [[replace(EMPTY, text=example.source.upper().strip())] for example in examples]

    shouting = condgen.Model(Shouting(), model.facts)
    assert shouting.generate(["eins. zwei"])[0].text == "EINS ZWEI"
    assert shouting.evaluate(["eins"], ["EINS"], metrics=["exact_match"]).scores["exact_match"] == 100
    for call in (
        lambda: shouting.generate(["eins"], ban=["a"]),
        lambda: shouting.generate([condgen.Example("eins", prefix="a")]),
        lambda: shouting.evaluate(["eins"], ["a"], search_errors=True),
        lambda: shouting.score(["eins"], ["a"]),
    ):
        with pytest.raises(condgen.CondgenError, match="is not offered by this kind of model"):
            call()


def test_an_exported_model_pickles():
    exported = condgen.load(STORED.with_name("exported-1"))
    assert pickle.loads(pickle.dumps(exported)).generate(["eins zwei"]) == exported.generate(["eins zwei"])
