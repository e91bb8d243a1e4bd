"""Tiny models of each pretrained family, with random weights, saved as transformers saves them."""

import io
import json
import shutil
import string
import tempfile
from functools import cache, partial
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers
from PIL import Image

import condgen
from toy import PAIRS, WORDS

POSITIONS = 64
WRITERS = ["t5", "flan-t5", "bart", "marian", "gpt2", "llama"]
SOURCES = ["eins zwei drei vier fünf sechs", "drei", "Zwei, vier und eins."]
_ROOT = tempfile.TemporaryDirectory()  # lasts for the session
_WORDS = [*WORDS, *WORDS.values()]
_CHARACTERS = string.ascii_letters + "ü.,:;|<>/[]"
_CHAT = (
    "{{ bos_token }}{% for message in messages %}Q: {{ message.content }} .</s>{% endfor %}"
    "{% if add_generation_prompt %}A:\n{% endif %}"
)
_BERT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
_T5 = {"d_model": 16, "d_ff": 24, "d_kv": 6, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_BART = {"d_model": 16, "max_position_embeddings": POSITIONS} | {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}


_WHISPER = {key: value for key, value in _BART.items() if key != "max_position_embeddings"} | {
    "max_source_positions": 100,
    "max_target_positions": POSITIONS,
    "decoder_start_token_id": 1,
}


def _unigram(_):
    pieces = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")] + [(f"▁{word}", -2.0) for word in _WORDS]
    return transformers.T5Tokenizer(vocab=[*pieces, *((piece, -5.0) for piece in "▁" + _CHARACTERS)], extra_ids=2)


def _byte_pairs(pre_tokenizer, special, alphabet):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(map(" ".join, PAIRS[:50]), trainer)
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def _byte_level(*special):
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return _byte_pairs(splitter, list(special), splitter.alphabet())


def _gpt2(_):
    return transformers.GPT2Tokenizer(**_byte_level("<|endoftext|>"))


def _whisper(_):
    special = ["<|startoftranscript|>", "<|notimestamps|>"]
    return transformers.WhisperTokenizer(**_byte_level("<|endoftext|>", *special), additional_special_tokens=special)


def _polyglot_whisper(_):
    special = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|es|>", "<|transcribe|>", "<|notimestamps|>"]
    return transformers.WhisperTokenizer(**_byte_level("<|endoftext|>", *special), additional_special_tokens=special)


def _mbart(kind, _):
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")] + [(f"▁{word}", -2.0) for word in _WORDS]
    pieces += [(piece, -5.0) for piece in "▁" + _CHARACTERS]
    return kind(vocab=[*pieces, *((token, 0.0) for token in ("en_XX", "de_DE", "<mask>"))])


def _nllb(_):
    pairs = _byte_pairs(tokenizers.pre_tokenizers.Metaspace(), ["<s>", "<pad>", "</s>", "<unk>"], list(_CHARACTERS))
    return transformers.NllbTokenizer(**pairs, extra_special_tokens=["eng_Latn", "deu_Latn"])


def _roberta(_):
    return transformers.RobertaTokenizer(**_byte_level("<s>", "<pad>", "</s>", "<unk>", "<mask>"))


def _llama(_):
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pairs = _byte_pairs(tokenizers.pre_tokenizers.Metaspace(), reserved, list(_CHARACTERS))
    return transformers.LlamaTokenizer(**pairs, chat_template=_CHAT)


def _word_pieces(_):
    letters = _CHARACTERS.lower()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS, *letters, *(f"##{c}" for c in letters)]
    return transformers.BertTokenizer(vocab={token: id for id, token in enumerate(dict.fromkeys(tokens))})


def _marian(folder):
    tokens = ["</s>", "<unk>", ">>en<<"]
    for index, side in enumerate(["source", "target"]):
        texts, model = [*(pair[index] for pair in PAIRS[:50]), _CHARACTERS.replace("ü", "")], io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, vocab_size=90, hard_vocab_limit=False,
            character_coverage=1, bos_id=-1, minloglevel=2, num_threads=1,
        )  # fmt: skip
        (folder / f"{side}.spm").write_bytes(model.getvalue())
        processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        tokens += map(processor.id_to_piece, range(len(processor)))
    ids = {token: id for id, token in enumerate(dict.fromkeys([*tokens, "<pad>"]))}
    (folder / "vocab.json").write_text(json.dumps(ids))
    return transformers.MarianTokenizer(*(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")))


_MODELS = {
    "t5": ("T5ForConditionalGeneration", _unigram, _T5),
    "flan-t5": (
        "T5ForConditionalGeneration",
        _unigram,
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "bart": ("BartForConditionalGeneration", _roberta, _BART),
    "untied-bart": ("BartForConditionalGeneration", _roberta, _BART | {"tie_word_embeddings": False}),
    "mbart": ("MBartForConditionalGeneration", partial(_mbart, transformers.MBartTokenizer), _BART),
    "mbart-50": ("MBartForConditionalGeneration", partial(_mbart, transformers.MBart50Tokenizer), _BART),
    "nllb": ("M2M100ForConditionalGeneration", _nllb, _BART),
    "marian": ("MarianMTModel", _marian, _BART | {"scale_embedding": True}),
    "whisper": ("WhisperForConditionalGeneration", _whisper, _WHISPER),
    "polyglot-whisper": ("WhisperForConditionalGeneration", _polyglot_whisper, _WHISPER),
    "gpt2": ("GPT2LMHeadModel", _gpt2, {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS}),
    "llama": ("LlamaForCausalLM", _llama, _BERT | {"num_key_value_heads": 2, "max_position_embeddings": POSITIONS}),
    "bert": ("BertForMaskedLM", _word_pieces, _BERT | {"max_position_embeddings": POSITIONS}),
    "roberta": ("RobertaForMaskedLM", _roberta, _BERT | {"max_position_embeddings": POSITIONS + 2}),
    "vit": ("ViTForImageClassification", None, _BERT | {"image_size": 32, "patch_size": 8}),
    "dinov2": ("Dinov2Model", None, _BERT | {"image_size": 64, "patch_size": 8}),
}


@cache
def tiny(name):
    """The folder of a model. Its weights are large enough that every one of them matters."""
    kind, make_tokenizer, settings = _MODELS[name]
    folder, kind = Path(_ROOT.name, name), getattr(transformers, kind)
    folder.mkdir()
    if make_tokenizer:
        tokenizer = make_tokenizer(folder)
        tokenizer.save_pretrained(folder)
        settings = settings | {f"{key}_token_id": getattr(tokenizer, f"{key}_token_id") for key in ("pad", "eos")}
        settings |= {"vocab_size": len(tokenizer) + 3 * ("t5" in name), "bos_token_id": tokenizer.bos_token_id}
        settings |= {"decoder_start_token_id": tokenizer.pad_token_id} if name == "marian" else {}
        settings |= {"vocab_size": 51_865} if name == "polyglot-whisper" else {}  # the size tells that it is one
    else:
        moments = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **moments).save_pretrained(folder)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind(kind.config_class(**settings))
        if name == "flan-t5":  # transformers ties every new T5
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.copy_(0.3 * torch.randn_like(weight) + (weight == 1))
        getattr(model, "final_logits_bias", torch.zeros(1)).normal_(std=0.3)
    model.save_pretrained(folder)
    return folder


def copy_of(name, folder, file="config.json", **settings):
    """A copy of a model in `folder`, with other settings in one of its files."""
    copy = shutil.copytree(tiny(name), folder / name)
    update(copy / file, settings)
    return copy


def update(path, values):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))


def half(name, **options):
    return {"type": "pretrained", "model": str(tiny(name) if name in _MODELS else name), **options}


def config(encoder, decoder=None, *, pairs=PAIRS[:16], **train):
    """Each half is a model's name or a whole section. By default the decoder is the encoder's other half."""
    sections = {"encoder": encoder, "decoder": decoder or encoder}
    names = {key: name for key, name in sections.items() if isinstance(name, str | Path) and name != "none"}
    return {
        "data": {"train": pairs, "dev": pairs[:2], "drop_overlap": False},
        **sections | {key: half(name) for key, name in names.items()},
        "metrics": ["perplexity"],
        "train": {"device": "cpu", "precision": "fp32", "warmup": 0, **train},
    }


def prepared(*halves, **settings):
    model = condgen.prepare(config(*halves, **settings)).model
    model.network.eval()
    return model


@cache
def untuned(name):
    """Both halves of a model as it came. Tests share it, so none may change it."""
    return prepared(name)


def pictures(folder):
    """Four files of noise in different tints, each with a caption."""
    generator, pairs = torch.Generator().manual_seed(0), []
    for index, word in enumerate(list(WORDS.values())[:4]):
        pixels = torch.rand(32, 32, 3, generator=generator) * torch.rand(3, generator=generator) * 255
        Image.fromarray(pixels.byte().numpy()).save(folder / f"{index}.png")
        pairs.append((str(folder / f"{index}.png"), word))
    return pairs
