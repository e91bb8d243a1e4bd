import random

import pytest

import condgen
from condgen.data.splits import Splits
from toy import PAIRS, tiny_config


def splits(**data):
    return Splits(condgen.load_config(tiny_config(data=data)).tasks["main"])


def test_cut_splits_share_no_source_or_target_and_lose_no_row():
    rng = random.Random(1)
    rows = [(f"s{rng.randrange(400)}", f"t{rng.randrange(400)}") for _ in range(300)]
    cut = splits(train=rows, split={"dev": 20, "test": 30})
    parts = [cut.examples(name) for name in ("train", "dev", "test")]
    assert [len(part) for part in parts[1:]] == [20, 30]
    texts = [{text for row in part for text in (row.source, *row.references)} for part in parts]
    assert sum(map(len, texts)) == len(set.union(*texts))
    assert sorted((row.source, text) for part in parts for row in part for text in row.references) == sorted(rows)


def test_cut_follows_its_own_seed_and_not_the_order_of_rows():
    def test_sources(rows, seed):
        return {row.source for row in splits(train=rows, split={"test": 10, "seed": seed}).examples("test")}

    assert test_sources(PAIRS, 0) == test_sources(PAIRS[::-1], 0) != test_sources(PAIRS, 1)


def test_rows_with_one_source_form_one_example_in_first_seen_order():
    dev = splits(train=PAIRS, dev=[("b", "1"), ("a", "2"), ("b", "3")]).examples("dev")
    assert [(row.source, row.references) for row in dev] == [("b", ("1", "3")), ("a", ("2",))]


def test_without_dev_a_slice_of_train_is_held_out():
    held = splits(train=PAIRS[:100])
    assert (len(held.examples("dev")), len(list(held.train()))) == (10, 90)


def test_impossible_cuts_say_why():
    with pytest.raises(condgen.CondgenError, match="too few to hold out"):
        splits(train=PAIRS[:10], split={"dev": 10}).examples("dev")
    with pytest.raises(condgen.CondgenError, match="share_targets"):
        splits(train=[(source, "same") for source, _ in PAIRS], split={"dev": 10}).examples("dev")
