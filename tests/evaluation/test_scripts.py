"""Scores in scripts without spaces, and warnings where a score would mislead."""

import json

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

import condgen
from condgen.evaluation import translation
from toy import PAIRS, tiny_config, write_lines

TEXTS = {
    "zh": "一只黑色的狗在公园的草地上追着一个红色的球跑来跑去，孩子们在旁边看着它。",
    "ja": "黒い犬が公園の芝生の上で赤いボールを追いかけて走り回っています。",
    "th": "สุนัขสีดำตัวหนึ่งกำลังวิ่งไล่ลูกบอลสีแดงอยู่บนสนามหญ้าในสวนสาธารณะ",
    "km": "ឆ្កែខ្មៅមួយកំពុងរត់ដេញតាមបាល់ពណ៌ក្រហមនៅលើស្មៅក្នុងសួនច្បារ",
}


@pytest.mark.parametrize("language", TEXTS)
def test_equal_text_scores_100_and_a_near_miss_nearly(language, caplog):
    text, metrics = TEXTS[language], ["bleu", "bleu4", "rougeL_coco", "rouge2", "wer"]
    equal, near = (condgen.compute_metrics([output], [text], metrics) for output in (text, text[1:]))
    assert list(equal.values()) == pytest.approx([100, 100, 100, 100, 0])
    assert all(90 < score < 100 for score in [*list(near.values())[:4], 100 - near["wer"]])
    assert f"tok:{'zh' if language == 'zh' else 'char'}" in equal.signatures["bleu"]
    assert (equal.signatures["wer"][:8], equal.signatures["bleu4"], caplog.text) == ("tok:char", "tok:char", "")


def test_text_that_is_split_into_words_is_scored_by_them():
    scores = condgen.compute_metrics(["一只 黑色 的 狗 在 跑"], ["一只 白色 的 狗 在 跑"], ["bleu", "wer"])
    assert ("tok:13a" in scores.signatures["bleu"], scores["wer"]) == (True, pytest.approx(100 / 6))


def test_values_are_found_in_text_without_spaces():
    table = {"name": "北京烤鸭", "price": 30, "other": "Al"}
    assert condgen.compute_metrics(["这家北京烤鸭卖30元Alan"], ["a"], ["stated_values"], sources=[table]) == {
        "stated_values": pytest.approx(200 / 3)
    }


def test_a_resumed_run_keeps_the_tokenizer_of_its_bleu(here):
    condgen.train(tiny_config(steps=1) | {"metrics": [{"type": "bleu", "tokenize": "char"}]}, "model", progress=False)
    condgen.train(tiny_config(steps=2) | {"metrics": ["bleu"]}, "model", resume=True, progress=False)
    last = json.loads((here / "model/log.jsonl").read_text().splitlines()[-1])
    assert (last["step"], "tok:char" in last["signatures"]["main"]["bleu"]) == (2, True)


def test_tokenized_outputs_get_one_warning(caplog):
    texts = ["A dog runs , fast ."] * 3000
    condgen.compute_metrics(texts, texts, [{"type": "bleu", "tokenize": "none"}, "chrf"])
    assert not caplog.text
    condgen.compute_metrics(texts, texts, ["bleu"])
    assert caplog.text.count("look tokenized") == 1


def test_chunks_give_sacrebleus_score_and_signature(monkeypatch):
    monkeypatch.setattr(translation, "_CHUNK", 7)
    outputs, first = [target for _, target in PAIRS[:20]], [target for _, target in PAIRS[1:21]]
    second = [*outputs[:7], *[None] * 13]
    ours = condgen.compute_metrics(outputs, [list(filter(None, both)) for both in zip(first, second, strict=True)])
    for name, scorer in {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}.items():
        assert ours[name] == pytest.approx(scorer.corpus_score(outputs, [first, second]).score)
        assert ours.signatures[name] == scorer.get_signature().format()


def test_rouge_lsum_equals_rouge_scores_with_or_without_line_breaks():
    output, reference = "The cats sat down.\nDogs were barking loudly.", "A dog barked.\nThen the cat sat down."
    expected = 100 * RougeScorer(["rougeLsum"], use_stemmer=True).score(reference, output)["rougeLsum"].fmeasure
    assert condgen.compute_metrics([output], [reference], ["rougeLsum"])["rougeLsum"] == pytest.approx(expected)
    in_one_line = [[text.replace("\n", " ")] for text in (output, reference)]
    scores = condgen.compute_metrics(*in_one_line, ["rougeLsum", "rougeL"])
    assert scores["rougeLsum"] == pytest.approx(expected)
    assert scores["rougeL"] < expected


def test_cider_of_one_picture_warns(caplog):
    assert condgen.compute_metrics(["a dog runs"], ["a dog runs"], ["cider"])["cider"] == 0
    assert "one alone scores 0" in caplog.text


@pytest.mark.parametrize("flags", [[], ["--hyp-field", "caption", "--ref-field", "caption"]])
def test_coco_results_are_joined_by_id(flags, here, cli):
    rows = [{"image_id": n, "caption": text} for n, text in enumerate(["a dog runs", "two cats sleep", "it rains"])]
    whole = {
        "images": [{"id": n} for n in range(3)],
        "annotations": [row | {"id": 9 - n} for n, row in enumerate(rows)],
    }
    files = write_lines(here / "a.json", [json.dumps(rows[::-1])]), write_lines(here / "b.json", [json.dumps(whole)])
    assert json.loads(cli("metrics", *files, *flags, "--metric", "exact_match", "--json")) == {"exact_match": 100}


@pytest.mark.parametrize("name", ["id", "imageId"])
def test_records_are_joined_on_their_ids_or_refused(name, here, cli):
    def metrics(outputs, references, status=0):
        write_lines(here / "a.csv", [f"{name},text", *outputs.split()])
        write_lines(here / "b.csv", [f"{name},target", *references.split()])
        return cli("metrics", "a.csv", "b.csv", "--metric", "exact_match", "--json", status=status)

    assert json.loads(metrics("2,b 1,a", "1,a 2,b")) == {"exact_match": 100}
    assert json.loads(metrics("1,a 1,b 2,c", "1,a 1,b 2,c")) == {"exact_match": 100}
    assert "b.csv has no row for the key '2'" in metrics("2,b 1,a", "1,a 3,b", status=2)
    assert "cannot be paired" in metrics("2,c 1,a 1,b", "1,a 1,b 2,c", status=2)


def test_a_text_field_called_id_is_no_key(here, cli):
    files = write_lines(here / "a.csv", ["en,id", "cat,kucing"]), write_lines(here / "b.csv", ["en,id", "cat,meong"])
    flags = ["--hyp-field", "id", "--ref-field", "id", "--metric", "exact_match", "--json"]
    assert json.loads(cli("metrics", *files, *flags)) == {"exact_match": 0}


def test_compare_joins_each_system_on_its_ids(here, cli):
    for name, rows in {"a": "2,b 1,a 3,c", "b": "3,c 2,b 1,a", "c": "1,a 2,b 3,c"}.items():
        write_lines(here / f"{name}.csv", ["id,target", *rows.split()])
    rows = json.loads(cli("compare", "a.csv", "b.csv", "c.csv", "--ref", "c.csv", "--metric", "exact_match", "--json"))
    assert [row["score"] for row in rows] == [100] * 3
