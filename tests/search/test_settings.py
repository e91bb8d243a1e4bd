import json
import math
from itertools import combinations

import pytest

import condgen
from toy import PAIRS, tiny_config, two_tasks, untrained, write_lines

SOURCES = [source for source, _ in PAIRS[:3]]


def first_token(model, source, **search):
    (found,) = model.generate([source], beam=9, n_best=9, max_length=1, details=True, **search)
    return {output.tokens: math.exp(output.details[0].log_prob) for output in found.n_best}


def test_ensemble_is_the_mean_of_the_probabilities():
    first, second = (untrained(tiny_config(decoder={"type": cell}), seed=1) for cell in ("lstm", "gru"))
    a, b = first_token(first, "eins"), first_token(second, "eins")
    assert first_token(first, "eins", ensemble=[second]) == pytest.approx({ids: (a[ids] + b[ids]) / 2 for ids in a})
    (found,), (alone,) = first.generate(["eins"], ensemble=[first, first]), first.generate(["eins"])
    assert (found.tokens, found.log_prob) == (alone.tokens, pytest.approx(alone.log_prob))


def test_fusion_is_the_normalized_product():
    model, plain = untrained(tiny_config()), untrained(tiny_config() | {"encoder": "none"}, seed=1)
    a, b = first_token(model, "eins"), first_token(plain, None)
    odds = {ids: a[ids] * b[ids] ** 0.5 for ids in a}
    found = first_token(model, "eins", fusion=plain, fusion_weight=0.5)
    assert found == pytest.approx({ids: value / sum(odds.values()) for ids, value in odds.items()})


def test_copied_words_pass_through_ensembles_fusion_and_phrases():
    model, other = untrained(tiny_config(decoder={"copy": True})), untrained(tiny_config(), seed=1)
    plain = untrained(tiny_config(decoder={"type": "feedforward"}) | {"encoder": "none"})
    found = model.generate(
        ["eins qux", "zed"], ensemble=[other], fusion=plain, require=[["qux"], []], ban=["zed"], details=True
    )
    assert "qux" in found[0].text.split()
    assert "zed" not in found[1].text
    assert all(len(detail.copied) == 3 and 0 < sum(detail.copied) < 1 for detail in found[0].details)


def test_reverse_model_reranks_by_the_sum():
    model = untrained(tiny_config())
    reverse = untrained(tiny_config(data={"train": [pair[::-1] for pair in PAIRS[:50]]}))
    search = {"min_length": 1, "max_length": 3, "length_penalty": 0, "n_best": 5}
    (plain,) = model.generate(["eins zwei"], **search)
    sums = [output.log_prob + 2 * reverse.score([output.text], ["eins zwei"])[0] for output in plain.n_best]
    (found,) = model.generate(["eins zwei"], reverse=reverse, reverse_weight=2, **search)
    assert [output.score for output in found.n_best] == pytest.approx(sorted(sums, reverse=True))


def test_diverse_lists_share_fewer_words():
    model = untrained(tiny_config(), spread=0.5)

    def shared(**search):
        lists = [found.n_best for found in model.generate(SOURCES, n_best=3, min_length=3, max_length=3, **search)]
        assert all(len({output.tokens for output in outputs}) == 3 for outputs in lists)
        return sum(len(set(a.tokens) & set(b.tokens)) for outputs in lists for a, b in combinations(outputs, 2))

    assert shared(diversity=5) < shared() / 2


def test_details_add_up(model):
    for output in (output for found in model.generate(SOURCES, n_best=2, details=True) for output in found.n_best):
        assert "".join(detail.text for detail in output.details) == output.text
        assert sum(detail.log_prob for detail in output.details) == pytest.approx(output.log_prob, abs=1e-4)
        assert [sum(detail.attention) for detail in output.details] == pytest.approx(
            [1] * len(output.details), abs=1e-5
        )


def test_a_table_supplies_its_own_phrases():
    data = {"train": [({"name": "A", "food": "b"}, "A has b")], "dev": [({"name": "A"}, "A")]}
    model = untrained(tiny_config(data=data, encoder={"type": "table"}, decoder={"tokenizer": "subwords"}))
    (found,) = model.generate([{"name": "Café Ñ", "food": "b"}], require_fields=["name"], beam=2)
    assert condgen.compute_metrics(
        [found], ["x"], [{"type": "stated_values", "fields": ["name"]}], sources=[{"name": "Café Ñ"}]
    ) == {"stated_values": 100}
    with pytest.raises(condgen.CondgenError, match="no field 'nmae'"):
        model.generate([{"name": "A"}], require_fields=["nmae"])


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"top_k": 3}, "setting of the method 'sample'"),
        ({"method": "sample", "require": [["one"]]}, "cannot be required of samples"),
        ({"diversity": 1, "require": ["one"]}, "each decide which hypotheses survive"),
        ({"method": "exact", "length_penalty": 1}, "no length_penalty"),
        ({"method": "exact", "rule": lambda scores, _: scores + 1}, "scores that only fall"),
        ({"mbr": "perplexity"}, "compares two texts"),
        ({"require": ["seven"]}, "cannot write 'seven'"),
        ({"require": [["one"], ["two"]]}, "more entries than the 1 inputs"),
        ({"require_fields": ["a"]}, "such as table"),
        ({"min_length": 9, "max_length": 3}, "more than max_length"),
    ],
)
def test_what_cannot_be_done_is_explained(model, search, message):
    with pytest.raises(condgen.CondgenError, match=message):
        model.generate(["eins"], **search)


def test_models_with_other_vocabularies_are_refused(model):
    with pytest.raises(condgen.CondgenError, match="different target vocabularies"):
        model.generate(["eins"], ensemble=[untrained(tiny_config(decoder={"tokenizer": "chars"}))])


def test_impossible_demands_give_a_blank_and_a_warning(model, caplog):
    (found,) = model.generate(["eins"], ban=["one"], require=["one"])
    assert (found.text, found.finished) == ("", False)
    assert "input 1: no output" in caplog.text


def test_samples_depend_on_the_seed_and_the_place_alone():
    model, search = untrained(tiny_config()), {"method": "sample", "seed": 1, "min_length": 6}
    whole = [output.tokens for output in model.generate(["eins"] * 4, **search)]
    assert [output.tokens for chunk in model.stream([["eins"], ["eins"] * 3], **search) for output in chunk] == whole
    assert len(set(whole)) == 4


def test_flags(trained, here, cli):
    inputs = write_lines(here / "in.txt", ["eins zwei", "", "drei vier"])
    phrases = write_lines(here / "phrases.txt", ["six\tfive four", "", ""])
    lines = cli(
        "generate", trained, inputs, "--require", phrases, "--ban", "two", "--ensemble", trained, "--details", "--json"
    )
    first, blank, last = map(json.loads, lines.splitlines())
    assert ("six" in first["text"], "five four" in first["text"], "two" in first["text"]) == (True, True, False)
    assert (blank["text"], last["text"], len(last["details"][0]["attention"])) == ("", "three four", 3)
    assert "only 1 entries" in cli("generate", trained, inputs, "--require", write_lines(phrases, ["six"]), status=2)


def test_a_task_of_another_model_is_named_and_never_guessed(here):
    model = untrained(two_tasks(width=8))
    model.save("both")
    search = {"task": "whole", "min_length": 1, "max_length": 2, "method": "exact"}
    with pytest.raises(condgen.CondgenError, match="FOLDER:TASK"):
        model.generate(["eins"], reverse="both", **search)
    for reverse in ("both:first", model.task("first")):
        (found,) = model.generate(["eins"], reverse=reverse, reverse_weight=1, **search)
        backward = model.score([found.text], ["eins"], task="first")[0]
        assert found.score == pytest.approx(found.log_prob + backward, abs=1e-4)


def test_a_member_that_was_trained_again_is_read_again(here):
    model = untrained(tiny_config())
    for seed in (1, 2):
        other = untrained(tiny_config(), seed=seed)
        other.save("other", overwrite=True)
        expected = first_token(model, "eins", ensemble=[other])
        assert first_token(model, "eins", ensemble=["other"]) == pytest.approx(expected, abs=1e-5)


def test_a_search_that_cannot_work_is_noticed_before_training(caplog):
    condgen.check(tiny_config() | {"search": {"shortlist": 5}})
    assert "lexicon: true" in caplog.text


def test_requiring_what_is_written_anyway_changes_nothing():
    model, sources = untrained(tiny_config(), spread=0.5), [source for source, _ in PAIRS[:30]]
    free = model.generate(sources, beam=3, min_length=4, max_length=6)
    phrases = [[word for word in output.text.split() if word.isalpha()][-1:] for output in free]
    assert model.generate(sources, beam=3, min_length=4, max_length=6, require=phrases) == free
