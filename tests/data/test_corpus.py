import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import condgen
from condgen.data.batching import plan_batches
from condgen.training.preparation import prepare_run
from toy import PAIRS, tiny_config, write_lines


def prepared(**data):
    model, corpora = prepare_run(condgen.load_config(tiny_config(data=data)), torch.device("cpu"))
    return model.task().codec, corpora["main"]


def test_pairs_with_a_blank_side_are_skipped_and_counted_and_the_rest_stay_aligned(tmp_path, caplog):
    sides = {"source": ["a", "", "c", "d"], "target": ["A", "B", " ", "D"]}
    codec, corpus = prepared(train={k: write_lines(tmp_path / k, v) for k, v in sides.items()}, dev=PAIRS[:2])
    last = corpus.items[1]
    assert len(corpus.items) == 2
    assert codec.sources[""].featurizer.tokenizer.decode(last.sources[0]["tokens"][:-1]) == "d"
    assert codec.decode(last, last.target[:-1]) == "D"
    assert "Skipped 2 training pairs with a blank side" in caplog.text
    assert "source:2" in caplog.text


def test_long_pairs_are_skipped_in_train_but_kept_in_dev(caplog):
    long = ("a " * 9, "b")
    _, corpus = prepared(train=[("a", "b"), long], dev=[("c " * 20, "b")], max_length=5)
    assert (len(corpus.items), len(corpus.held_out["dev"])) == (1, 1)
    assert "Skipped 1 training pair longer than" in caplog.text
    with pytest.raises(condgen.CondgenError, match=r"nothing to train on.*max_length"):
        prepared(train=[long], dev=PAIRS[:1], max_length=5)


def test_a_run_that_would_lose_most_of_its_data_is_refused():
    with pytest.raises(condgen.CondgenError, match=r"Over half.*Skipped 81 training pairs longer than data.max_length"):
        prepared(train=[("a", "b")] * 9 + [("a " * 9, "b")] * 81, dev=PAIRS[:1], max_length=5)
    with pytest.raises(condgen.CondgenError, match="Part 2 of the training data gives no pair"):
        prepared(train={"parts": [PAIRS[1:9], [("a", "")]]}, dev=PAIRS[:1])
    few_words = {"tokenizer": {"type": "words", "min_count": 2}}
    with pytest.raises(condgen.CondgenError, match="of the target tokens of the training data are unknown"):
        condgen.check(tiny_config(data={"train": [("a", "b b c d e f g")], "dev": PAIRS[:1]}, decoder=few_words))


def test_an_edited_file_is_read_afresh(tmp_path):
    sizes = []
    for rows in (["a,b"], ["a,b", "c,d"]):
        sizes.append(
            len(prepared(train=write_lines(tmp_path / "a.csv", ["source,target", *rows]), dev=PAIRS[:1])[1].items)
        )
    assert sizes == [1, 2]


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1), st.integers(1, 200))
def test_batches_hold_each_example_once_and_keep_to_their_size(sizes, tokens):
    lengths = np.array(sizes, np.int32)
    batches = plan_batches(lengths, tokens, rng=np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(len(sizes)))
    assert all(len(batch) == 1 or len(batch) * lengths[batch, 1].max() <= tokens for batch in batches)


class Numbers(condgen.Featurizer):
    def featurize(self, value):
        return {"values": np.array(value)}


class Ignoring(condgen.Encoder):
    featurizer = Numbers

    def __init__(self, options, inputs):
        super().__init__(width=16)


@pytest.mark.parametrize(
    "values", [([1, 2], [0.5, 0.75]), ([0.5, 0.75], [1, 2]), ([True, False], [2, 3]), (np.int8([1, 2]), [300, 2**40])]
)
def test_arrays_of_several_types_keep_their_values(values):
    condgen.register("ignoring")(Ignoring)
    pairs = [(value, "one") for value in values]
    bench = condgen.prepare(tiny_config(data={"train": pairs, "dev": [([7], "one")]}) | {"encoder": "ignoring"})
    task, expected = bench.model.task(), sorted(map(list, values))
    assert sorted(next(bench.batches()).sources[0]["values"].tolist()) == expected
    unstored = task.collate(task.codec.encode([condgen.Example(value) for value in values]))
    assert sorted(unstored.sources[0]["values"].tolist()) == expected


class Lengths(condgen.Featurizer):
    extensions, total = (".txt",), 0

    def fit(self, values):
        for path in values:
            self.total += int(path.read_text())

    def featurize(self, value):
        if not value.exists() or not value.read_text().isdigit():
            raise condgen.CondgenError("bad file")
        return {"values": np.array([self.total])}


def test_skip_unreadable_holds_for_a_featurizer_whose_fit_opens_the_files(here, caplog):
    condgen.register("lengths")(type("LengthEncoder", (Ignoring,), {"featurizer": Lengths}))
    for name, text in {"a.txt": "3", "b.txt": "damaged", "c.txt": "4"}.items():
        (here / name).write_text(text)
    pairs = [(name, "one") for name in ("a.txt", "missing.txt", "b.txt", "c.txt")]
    data = {"train": pairs, "dev": pairs[:1], "skip_unreadable": True, "drop_overlap": False}
    bench = condgen.prepare(tiny_config(data=data) | {"encoder": "lengths"})
    assert next(bench.batches()).sources[0]["values"].tolist() == [[7], [7]]
    assert "Skipped 2 training pairs" in caplog.text
    with pytest.raises(condgen.CondgenError, match=r"memory:2.*missing\.txt"):
        condgen.prepare(tiny_config(data=data | {"skip_unreadable": False}) | {"encoder": "lengths"})


def test_copying_from_an_input_without_text_is_pointed_out(caplog):
    condgen.register("ignoring")(Ignoring)
    condgen.check(tiny_config(decoder={"copy": True}))
    assert "no text to copy" not in caplog.text
    data = {"train": [([1], "one")], "dev": [([2], "two")]}
    condgen.check(tiny_config(data=data, decoder={"copy": True}) | {"encoder": "ignoring"})
    assert "no text to copy" in caplog.text
