"""Runs a tuned t5-small on Reuters as condgen's int8 graph and in CTranslate2's int8. Needs an idle Linux machine.

Each run is a whole process, from a file of raw text to raw text, with a batch on each core. CTranslate2 gets an
environment of its own. A last table sets each of its runs against our fastest one with at least its ROUGE-1, less 0.3.

Run: CONDGEN_DATA=... python benchmarks/beside_ctranslate2.py WORK_FOLDER MODEL [--inputs 1000]
"""

import argparse
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import condgen
from condgen.data.batching import usable_cores
from processes import Finished, run, run_condgen

NAME, PROMPT = "google-t5/t5-small", "summarize: "
MAX_LENGTH, ROUGE_SLACK = 48, 0.3
THEIR_BEAMS = 4, 2, 1
OUR_SEARCHES = (4, None), (4, 1.5), (2, 1.5), (1, None)  # beams and margins
TRANSLATE = """
import sys, ctranslate2, tokenizers
folder, path, prompt, cores, beam, max_length = sys.argv[1:]
tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
translator = ctranslate2.Translator(folder, compute_type="int8", inter_threads=int(cores), intra_threads=1)
sources = tokenizer.encode_batch([prompt + line.rstrip("\\n") for line in open(path, encoding="utf-8")])
search = {"beam_size": int(beam), "max_decoding_length": int(max_length), "max_batch_size": 32}
for result in translator.translate_batch([source.tokens for source in sources], **search):
    print(tokenizer.decode([tokenizer.token_to_id(token) for token in result.hypotheses[0]]))
"""


class Result(NamedTuple):
    search: str
    speed: float
    rouge: float


def install_peer(environment: Path) -> Path:
    """The Python of an environment with CTranslate2."""
    if not (environment / "bin/ct2-transformers-converter").exists():
        run(sys.executable, "-m", "venv", environment)
        run(environment / "bin/pip", "install", "ctranslate2==4.9.5", "tokenizers==0.23.3")
    return environment / "bin/python"


def convert(model: condgen.Model, python: Path, work: Path) -> Path:
    """The model in CTranslate2's format. Its converter needs transformers and torch, so it runs in our Python."""
    import transformers

    theirs, task = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME), model.task()
    theirs.encoder.load_state_dict(task.encoders[0].body.model.state_dict())
    theirs.decoder.load_state_dict(task.decoder.body.model.state_dict())  # the output layer is tied to its embeddings
    theirs.save_pretrained(work / "tuned")
    transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(work / "tuned")
    packages = run(python, "-c", "import site; print(site.getsitepackages()[0])").output.strip()
    script = f"import sys; sys.path.append({packages!r}); from ctranslate2.converters.transformers import main; main()"
    options = "--quantization", "int8", "--copy_files", "tokenizer.json", "--force"
    run(sys.executable, "-c", script, "--model", work / "tuned", "--output_dir", work / "converted", *options)
    return work / "converted"


def export(folder: Path, work: Path, sources: list[str]) -> Path:
    shutil.rmtree(work / "int8", ignore_errors=True)
    overrides = {"search.no_repeat_ngram": 0, "search.max_length": MAX_LENGTH, "search.margin": None}
    condgen.export(folder, work / "int8", format="onnx", precision="int8", inputs=sources[:16], overrides=overrides)
    return work / "int8"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="gets CTranslate2's environment, and both forms of the model")
    parser.add_argument("model", type=Path, help="a t5-small from configs/reuters-t5*.yaml")
    parser.add_argument("--inputs", type=int, default=1000, help="the first so many of the test split")
    arguments = parser.parse_args()
    work, model = arguments.work.absolute(), condgen.load(arguments.model, device="cpu")
    python, examples = install_peer(work / "env"), model.examples("test")[: arguments.inputs]
    sources, path = [" ".join(example.source.split()) for example in examples], work / "sources.txt"
    path.write_text("".join(source + "\n" for source in sources), encoding="utf-8")
    converted, graph = convert(model, python, work), export(arguments.model, work, sources)

    def score(name: str, search: str, done: Finished) -> Result:
        references = [example.references for example in examples]
        rouge = condgen.compute_metrics(done.output.splitlines(), references, ["rouge1"])["rouge1"]
        result = Result(search, len(sources) / done.seconds, rouge)
        print(f"| {name} | {search} | {result.speed:.1f} | {rouge:.2f} | {done.megabytes:,.0f} |", flush=True)
        return result

    print("| program | search | inputs/s | ROUGE-1 | MB |\n|---|---|---|---|---|")
    theirs, ours = [], []
    for beam in THEIR_BEAMS:
        done = run(python, "-c", TRANSLATE, converted, path, PROMPT, usable_cores(), beam, MAX_LENGTH)
        theirs.append(score("CTranslate2", f"beam {beam}", done))
    for beam, margin in OUR_SEARCHES:
        done = run_condgen("generate", graph, path, "--beam", beam, *(["--margin", margin] if margin else []))
        ours.append(score("condgen", f"beam {beam}" + (f", margin {margin}" if margin else ""), done))

    print("\n| CTranslate2 at | ratio at equal search | ratio at equal ROUGE-1 |\n|---|---|---|")
    for peer in theirs:
        same = next((f"{result.speed / peer.speed:.2f}" for result in ours if result.search == peer.search), "")
        as_good = [result for result in ours if result.rouge >= peer.rouge - ROUGE_SLACK]
        best = max(as_good, key=lambda result: result.speed, default=None)
        at_equal_rouge = f"{best.speed / peer.speed:.2f}, at {best.search}" if best else "not reached"
        print(f"| {peer.search} | {same} | {at_equal_rouge} |")


if __name__ == "__main__":
    main()
