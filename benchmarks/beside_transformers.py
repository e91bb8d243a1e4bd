"""Runs t5-small on Reuters in condgen and in transformers, and prints speeds and peak memory. Needs an idle machine.

Training: all weights, in bf16, with the model's own dropout. Both sides get the same pairs, 32 for each timed update,
and up to 5 updates come first that are not timed. `Seq2SeqTrainer` groups by length and has fused AdamW. It needs
`accelerate`, which peft installs (or: pip install accelerate).

Search: beam 4 with the weights of MODEL, a t5-small from configs/reuters-t5*.yaml, from raw text to raw text.

Run: CONDGEN_DATA=... python benchmarks/beside_transformers.py MODEL [--steps 20] [--inputs 200]
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import condgen
from condgen.data.batching import in_chunks, plan_batches
from condgen.data.splits import Splits
from processes import run

NAME, PROMPT = "google-t5/t5-small", "summarize: "
PAIRS_PER_UPDATE = 32
BEAM, BATCH_SIZE, MAX_LENGTH = 4, 32, 48
Pairs = list[tuple[str, str]]


def measure(side: Any, work: Path, *arguments: Any) -> dict[str, Any]:
    """Calls a function of this file in a process of its own."""
    call = json.dumps([side.__name__, str(work), *arguments])
    done = run(sys.executable, __file__, "--child", call, THP_MEM_ALLOC_ENABLE="1")
    return json.loads((work / "result.json").read_bytes()) | {"megabytes": done.megabytes}


def read_pairs(path: Path) -> Pairs:
    return [(source, target) for source, target in json.loads(path.read_bytes())]


def configuration(pairs: Pairs, **train: Any) -> dict[str, Any]:
    return {
        "data": {"train": pairs, "dev": pairs[:1]},
        "encoder": {"type": "pretrained", "model": NAME, "prompt": PROMPT},
        "decoder": {"type": "pretrained", "model": NAME},
        "metrics": ["perplexity"],
        "train": {"device": "cpu", "precision": "bf16", "label_smoothing": 0, **train},
    }


def prepare(work: Path, folder: str, steps: int, inputs: int) -> dict[str, Any]:
    """Writes the pairs and the tuned weights, and finds the `batch_tokens` that makes `steps` updates of a pass."""
    import transformers

    model = condgen.load(folder, device="cpu")
    recipe = condgen.load_config(Path(__file__).parent.parent / "configs" / "reuters-t5.yaml")
    splits = Splits(recipe.tasks["main"])
    for split, count in {"train": steps * PAIRS_PER_UPDATE, "test": inputs}.items():
        examples = random.Random(0).sample(splits.examples(split), count)
        pairs = [(example.source, example.references[0]) for example in examples]
        (work / f"{split}.json").write_text(json.dumps(pairs))

    theirs, task = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME), model.task()
    theirs.encoder.load_state_dict(task.encoders[0].body.model.state_dict())
    theirs.decoder.load_state_dict(task.decoder.body.model.state_dict())  # the output layer is tied to its embeddings
    theirs.save_pretrained(work / "tuned")

    examples = [condgen.Example(source, (target,)) for source, target in read_pairs(work / "train.json")]
    items = (task.codec.pairs(*pair)[0] for pair in zip(task.codec.encode(examples), examples, strict=True))
    lengths = np.array(list(map(task.codec.lengths, items)))
    return {"batch_tokens": next(tokens for tokens in range(32, 10_000) if len(plan_batches(lengths, tokens)) <= steps)}


def train_condgen(work: Path, steps: int, untimed: int, batch_tokens: int) -> dict[str, float]:
    class Clock(condgen.Callback):
        def on_update(self, update: condgen.Update) -> None:
            marks.append((time.perf_counter(), update.epoch))

    pairs, marks = read_pairs(work / "train.json"), []
    never = 10**6
    settings = configuration(pairs, steps=untimed + steps, batch_tokens=batch_tokens, validate_every=never)
    condgen.train(settings, work / "run", overrides={"train.save_every": never}, callbacks=[Clock()], progress=False)
    (began, first), (ended, last) = marks[untimed - 1], marks[-1]
    return {"pairs": (last - first) * len(pairs), "seconds": ended - began}


def train_transformers(work: Path, steps: int, untimed: int) -> dict[str, float]:
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

    class Trainer(transformers.Seq2SeqTrainer):
        def _get_train_sampler(self, dataset: Any) -> list[int]:
            """Grouped as a large corpus is: 50 batches at a time. Of so few pairs, it would sort only a quarter."""
            lengths = [len(pair["input_ids"]) for pair in dataset]
            return transformers.trainer_pt_utils.get_length_grouped_indices(lengths, PAIRS_PER_UPDATE, 50)

    tokenizer, marks = transformers.AutoTokenizer.from_pretrained(NAME), []
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME)
    options = transformers.Seq2SeqTrainingArguments(
        str(work / "trainer"), max_steps=untimed + steps, per_device_train_batch_size=PAIRS_PER_UPDATE,
        use_cpu=True, bf16=True, train_sampling_strategy="group_by_length", optim="adamw_torch_fused",
        eval_strategy="no", save_strategy="no", logging_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    Trainer(
        model,
        options,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model),
        train_dataset=[tokenizer(PROMPT + text, text_target=title) for text, title in read_pairs(work / "train.json")],
        callbacks=[Clock()],
    ).train()
    return {"pairs": steps * PAIRS_PER_UPDATE, "seconds": marks[-1] - marks[untimed - 1]}


def timed_search(work: Path, generate: Callable[[list[str]], list[str]]) -> dict[str, float]:
    sources, references = map(list, zip(*read_pairs(work / "test.json"), strict=True))
    generate(sources[:2])  # whatever is done once
    began = time.perf_counter()
    outputs = generate(sources)
    speed = len(sources) / (time.perf_counter() - began)
    return {"speed": speed, **condgen.compute_metrics(outputs, references, ["rouge1"])}


def search_condgen(work: Path, precision: str, folder: str) -> dict[str, float]:
    model = condgen.load(folder, device="cpu", overrides={"search.no_repeat_ngram": 0})
    search = {"beam": BEAM, "batch_size": BATCH_SIZE, "max_length": MAX_LENGTH, "precision": precision}
    return timed_search(work, lambda sources: [output.text for output in model.generate(sources, **search)])


def search_transformers(work: Path, precision: str) -> dict[str, float]:
    import transformers

    def generate(sources: list[str]) -> list[str]:
        ids, outputs = tokenizer([PROMPT + source for source in sources]).input_ids, {}
        for rows in in_chunks(sorted(range(len(ids)), key=lambda row: len(ids[row])), BATCH_SIZE):
            batch = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt")
            found = model.generate(**batch, num_beams=BEAM, max_new_tokens=MAX_LENGTH)
            outputs.update(zip(rows, tokenizer.batch_decode(found, skip_special_tokens=True), strict=True))
        return [outputs[row] for row in range(len(ids))]

    tokenizer, dtype = transformers.AutoTokenizer.from_pretrained(NAME), {"fp32": "float32", "bf16": "bfloat16"}
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(work / "tuned", dtype=dtype[precision])
    return timed_search(work, generate)


def compare_training(work: Path, steps: int, batch_tokens: int) -> None:
    untimed, speeds = min(steps, 5), []
    for name, side, *own in [("condgen", train_condgen, batch_tokens), ("transformers", train_transformers)]:
        found = measure(side, work, steps, untimed, *own)
        speeds.append(found["pairs"] / found["seconds"])
        details = f"{found['pairs'] / steps:.1f} pairs an update, {found['megabytes']:,.0f} MB"
        print(f"training, {name}: {speeds[-1]:.1f} pairs/s, {details}", flush=True)
    print(f"training, ratio: {speeds[0] / speeds[1]:.2f}")


def compare_search(work: Path, folder: str) -> None:
    fastest = []
    for name, side, precisions, *own in [
        ("condgen", search_condgen, ["fp32", "bf16", "int8"], folder),
        ("transformers", search_transformers, ["fp32", "bf16"]),
    ]:
        fastest.append(0.0)
        for precision in precisions:
            found = measure(side, work, precision, *own)
            fastest[-1] = max(fastest[-1], found["speed"])
            details = f"ROUGE-1 {found['rouge1']:.2f}, {found['megabytes']:,.0f} MB"
            print(f"beam {BEAM}, {name} in {precision}: {found['speed']:.1f} inputs/s, {details}", flush=True)
    print(f"beam {BEAM}, ratio of each side's fastest: {fastest[0] / fastest[1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the folder of a tuned t5-small")
    parser.add_argument("--steps", type=int, default=20, help="timed updates of each side")
    parser.add_argument("--inputs", type=int, default=200, help="test inputs to search for")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        prepared = measure(prepare, Path(scratch), arguments.model, arguments.steps, arguments.inputs)
        compare_training(Path(scratch), arguments.steps, prepared["batch_tokens"])
        compare_search(Path(scratch), arguments.model)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        function, work, *rest = json.loads(sys.argv[2])
        Path(work, "result.json").write_text(json.dumps(globals()[function](Path(work), *rest)))
    else:
        main()
