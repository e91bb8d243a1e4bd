"""Pretrained models from the Hugging Face Hub, as encoders and decoders. They need the `pretrained` extra."""

import condgen

_OFFERS: list[tuple[condgen.Kind, str, str, str]] = [
    ("encoder", "pretrained", "encoder:PretrainedEncoder", "T5's or Whisper's encoder, BERT, ViT, or a prompt."),
    ("decoder", "pretrained", "decoder:PretrainedDecoder", "T5's, BART's or Whisper's decoder, or a GPT."),
    ("featurizer", "pretrained", "featurizer:PretrainedFeaturizer", "Inputs as a pretrained encoder expects them."),
    ("tokenizer", "pretrained", "tokenizer:ModelTokenizer", "The tokenizer of a pretrained model that writes."),
    ("tokenizer", "huggingface", "tokenizer:JsonTokenizer", "A tokenizer.json file."),
]


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    return [condgen.Offer(kind, name, f"{__name__}.{at}", about) for kind, name, at, about in _OFFERS]
