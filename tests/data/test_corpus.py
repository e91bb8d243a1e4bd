import numpy as np
import pytest
from hypothesis import given, strategies as st

import condgen
from condgen.data.batching import plan_batches
from condgen.training.preparation import prepare_run
from toy import PAIRS, tiny_config, write_lines


def prepared(**data):
    model, corpora = prepare_run(condgen.load_config(tiny_config(data=data)), None)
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


def test_held_out_examples_that_stand_in_train_are_counted(caplog):
    prepared(train=PAIRS[:10], dev=PAIRS[7:12])
    assert "3 of 5 dev examples also stand in the training data" in caplog.text


def test_an_edited_file_is_read_afresh(tmp_path):
    sizes = []
    for rows in (["a,b"], ["a,b", "c,d"]):
        sizes.append(len(prepared(train=write_lines(tmp_path / "a.csv", ["source,target", *rows]), dev=PAIRS)[1].items))
    assert sizes == [1, 2]


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1), st.integers(1, 200))
def test_batches_hold_each_example_once_and_keep_to_their_size(sizes, tokens):
    lengths = np.array(sizes, np.int32)
    batches = plan_batches(lengths, tokens, rng=np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(len(sizes)))
    assert all(len(batch) == 1 or len(batch) * lengths[batch, 1].max() <= tokens for batch in batches)
