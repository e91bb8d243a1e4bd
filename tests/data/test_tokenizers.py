import unicodedata

import numpy as np
import pytest
from hypothesis import example, given, strategies as st

from condgen.data.featurizers import make_tokenizer
from condgen.interfaces.tokens import UNKNOWN, TokenizerOptions
from toy import PAIRS


def fitted(texts, **options):
    tokenizer = make_tokenizer(TokenizerOptions(**options))
    tokenizer.fit(texts)
    copy = make_tokenizer(tokenizer.options)
    copy.load(tokenizer.save())
    return copy


SUBWORDS = fitted([source for source, _ in PAIRS[:20]], dropout=0.5)


@given(st.text(st.characters(exclude_categories=["Cs"])))
@example("½ … 🙂 a@@ b ▁x▁ ㅋ  two  spaces\t<s> </s> <unk> <pad>")
def test_subwords_give_any_text_back(text):
    ids = SUBWORDS.encode(text)
    assert all(id > UNKNOWN for id in ids)
    assert SUBWORDS.decode(ids) == unicodedata.normalize("NFC", text)
    assert SUBWORDS.decode(SUBWORDS.perturb(ids, np.random.default_rng(0))) == SUBWORDS.decode(ids)


def test_subword_dropout_splits_tokens_and_follows_its_seed():
    ids = SUBWORDS.encode("eins zwei drei vier fünf sechs")
    first, again, other = (SUBWORDS.perturb(ids, np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert len(first) > len(ids)
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "text", "count"),
    [
        ({"type": "words"}, "t͡ʃʲ a", 2),
        ({"type": "words"}, '"Well, it\'s (so) good."', 10),
        ({"type": "words", "split_punctuation": False}, "<s> </s> <unk> <pad>", 4),
        ({"type": "words", "separator": ";"}, "V;IND PRS;3", 3),
        ({"type": "chars"}, "baust auf", 9),
    ],
)
def test_words_and_characters_give_known_text_back(options, text, count):
    tokenizer = fitted([text], **options)
    ids = tokenizer.encode(text)
    assert (len(ids), tokenizer.decode(ids)) == (count, text)
    assert min(ids) > UNKNOWN


def test_rare_words_become_unknown():
    tokenizer = fitted(["A a b"], type="words", lowercase=True, min_count=2)
    assert tokenizer.decode(tokenizer.encode("A b")) == "a <unk>"


@given(*[st.lists(st.sampled_from([*'  "-.,_\n▁19é周', "eins", "zwei"])).map("".join)] * 2)
@example('"eins" (zwei) eins-9', "eins (zwei 9")
def test_subwords_for_copying_give_any_text_back(text, source):
    assert SUBWORDS.decode(SUBWORDS.encode_for_copying(text, source)) == text
