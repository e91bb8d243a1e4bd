"""Runs a web export in Node, in Chromium and in Python, on the same calls. `benchmarks/javascript.py` uses it too."""

import json
import random
import subprocess
import threading
import unicodedata
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import condgen
from condgen.data.examples import Example
from condgen.data.facts import conform
from condgen.inference.onnx_backend import graph_inputs

PACKAGES = Path(__file__).parents[1] / "node_modules"
# Each call is a method's name and its arguments. One that is refused gives its message.
_CALL = """async ([address, calls]) => {
  const refused = (error) => { if (error.name !== "CondgenError") throw error; return { error: error.message }; };
  const model = await (await import(address)).load().catch(refused);
  const results = [];
  const call = async (name, ...rest) => model[name](...rest);
  for (const given of calls) results.push(model.error ? model : await call(...given).catch(refused));
  return JSON.stringify(results);
}"""
_ODD = """
    😀 👩‍👩‍👧 👍🏽 🇩🇪 ❤️ 1️⃣ ▁ ▁▁a a▁b <unk> </s> <0x41> __proto__ constructor
    Ærø İstanbul ıslak Straße STRASSE ΟΔΟΣ ǅ ﬁn Ångström naïve Łódź Nguyễn d'Été l’eau ½ x² ① Ｆｕｌｌ
    Привет 東京タワー 한국어 สวัสดี مرحبا שלום नमस्ते ᏣᎳᎩ 𝒜𝒷 ٣٤ ४२
    3.5 1,234 1.234,5 -7 −$2 1e3 .5 12:30 z.B. Dr. 3. etc. ... ?! . ! 。 "a" „b“ (c) [d] {e} a_b e-mail \\ aaaaa
"""
_SPACES = [" "] * 12 + ["", "", "  ", "\t", "\n", "\r\n", " \n\n"]
_SPACES += [*"\xa0\u2003\u3000\u200b\ufeff\x85\x1f\u2028\u2029\xad"]


def odd_texts(count, words):
    """Synthetic texts of `words`, among emoji, decomposed accents, ▁, capitals, other scripts and odd spaces."""
    rng, texts, odd = random.Random(0), [], _ODD.split()
    forms = [str] * 4 + [str.upper, str.upper, str.lower, str.title, partial(unicodedata.normalize, "NFD")]
    for _ in range(count):
        share = rng.random()
        parts = [rng.choice(odd if rng.random() < share**2 else words) for _ in range(rng.randint(1, 12))]
        texts.append(rng.choice(forms)(rng.choice(_SPACES) + "".join(part + rng.choice(_SPACES) for part in parts)))
    return texts


def in_node(folder, *calls):
    script = f"import {{ json }} from 'node:stream/consumers'; console.log(await ({_CALL})(await json(process.stdin)))"
    given = json.dumps([(folder / "index.js").as_uri(), calls])
    done = subprocess.run(["node", "--input-type=module", "-e", script], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def in_page(page, *calls):
    """In a page of the folder's server, which has no bundler and no import map."""
    return json.loads(page.evaluate(f"text => ({_CALL})(JSON.parse(text))", json.dumps(["/index.js", calls])))


def in_python(model, *calls):
    def call(name, argument, settings=()):
        try:
            if name == "generate":
                return list(map(_as_json, model.generate(argument, **dict(settings))))
            codec, example = model.codec(), Example(argument)
            example = conform(example, codec, model.facts[model.task_name()])
            arrays = {} if codec.is_blank(example) else graph_inputs(codec, codec.encode([example]))
            return {name: array[0].tolist() for name, array in arrays.items() if not name.endswith(".mask")}
        except condgen.CondgenError as error:
            return {"error": str(error)}

    return [call(*arguments) for arguments in calls]


def _as_json(output):
    names = "text", "record", "confidence", "accepted", "finished", "log_prob", "score"
    lists = {name: list(map(_as_json, getattr(output, name))) for name in ("n_best", "pieces")}
    return {name: getattr(output, name) for name in names} | lists | {"tokens": list(output.tokens)}


def agree(found, wanted, tolerance=1e-3):
    """Whether two results are equal, but for rounding and for the wording of a refusal."""
    if isinstance(found, dict) and isinstance(wanted, dict) and found.keys() == wanted.keys():
        return "error" in wanted or all(agree(found[key], wanted[key], tolerance) for key in wanted)
    if isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        return all(agree(*pair, tolerance) for pair in zip(found, wanted, strict=True))
    if isinstance(found, int | float) and float in (type(found), type(wanted)):  # as a long integer becomes
        return wanted is not None and abs(found - wanted) <= tolerance * max(abs(wanted), 1)
    return found == wanted


class _Files(SimpleHTTPRequestHandler):
    extensions_map = {".mjs": "application/octet-stream"}  # as many servers have it

    def log_message(self, *_):
        pass


@contextmanager
def static_server(folder):
    """The address of a server for the folder's files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
