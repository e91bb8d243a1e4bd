# SNIPS, with MiniLM tuned as the encoder.
data:
  source: text
  target: command
  train: ${CONDGEN_DATA}/snips/train.jsonl.gz
  dev: ${CONDGEN_DATA}/snips/dev.jsonl.gz
  test: ${CONDGEN_DATA}/snips/test.jsonl.gz
encoder: {type: pretrained, model: sentence-transformers/all-MiniLM-L6-v2, finetune: true}
decoder: {type: lstm, hidden: 160, copy: true, tokenizer: record}
metrics: [exact_match, field_f1]
train: {epochs: 3, validate_every: 5000}
