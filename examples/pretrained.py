"""A pretrained Hugging Face text encoder. It needs `pip install transformers`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tokenizers
import transformers
from torch import nn

import condgen


class HubFeaturizer(condgen.Featurizer):
    """Keeps the model's tokenizer and architecture in condgen's folder, which then opens without a network."""

    def fit(self, values: Iterable[Any]) -> None:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.options.model, trust_remote_code=False)
            config = transformers.AutoConfig.from_pretrained(self.options.model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise condgen.CondgenError(f"{self.options.model} could not be fetched: {error}") from None
        self.tokenizer, self.config = tokenizer.backend_tokenizer, config
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def featurize(self, value: Any) -> condgen.Arrays:
        ids, limit = self.tokenizer.encode(str(value)).ids, self.config.max_position_embeddings - 2
        if len(ids) > limit:
            raise condgen.TooLong(f"the text has {len(ids)} tokens, and this model reads {limit}. Split it.")
        return {"tokens": np.array(ids, np.int32)}

    def save(self) -> Mapping[str, bytes]:
        return {
            "tokenizer.json": self.tokenizer.to_str().encode(),
            "config.json": self.config.to_json_string().encode(),
        }

    def load(self, files: Mapping[str, bytes]) -> None:
        self.tokenizer = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
        # A key such as attn_implementation can name code to fetch, and loading a model must run none.
        settings = {
            key: value for key, value in json.loads(files["config.json"]).items() if "implementation" not in key
        }
        self.config = transformers.AutoConfig.for_model(**settings)


class Body(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_config(config, trust_remote_code=False)

    def forward(self, batch: condgen.Features) -> condgen.Features:
        states = self.model(batch["tokens"], attention_mask=batch.mask).last_hidden_state
        return condgen.Features({"states": states}, {"states": batch.mask})


@condgen.register("pretrained")
class PretrainedEncoder(condgen.Encoder):
    """A model such as BERT, frozen: it runs once for each text, and its states are cached on disk."""

    class Options(condgen.Options):
        model: str = "sentence-transformers/all-MiniLM-L6-v2"
        """A name on huggingface.co, or a folder."""

    featurizer = HubFeaturizer

    def __init__(self, options: Options, inputs: HubFeaturizer) -> None:
        super().__init__(width=inputs.config.hidden_size)
        self.name = options.model
        self.frozen: Body = Body(inputs.config)
        self.norm = nn.LayerNorm(self.width)

    def initialize(self) -> None:
        pretrained = transformers.AutoModel.from_pretrained(self.name, trust_remote_code=False)
        self.frozen.model.load_state_dict(pretrained.state_dict())

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        return condgen.Memory(self.norm(batch["states"]), batch.mask)
