# A typed record of a remark on a video game: ViGGO (Juraska et al., 2019), read from text to meaning.
data:
  source: text
  target: meaning
  train: ${CONDGEN_DATA}/viggo/train.jsonl.gz
  dev: ${CONDGEN_DATA}/viggo/dev.jsonl.gz
  test: ${CONDGEN_DATA}/viggo/test.jsonl.gz
encoder: text
decoder: {type: lstm, copy: true, tokenizer: record}   # the schema is inferred
metrics: [exact_match, field_f1]
train: {epochs: 12}
