# Headlines from all Reuters pairs, by fine-tuning t5-small.
data:
  source: lead
  target: headline
  train: ${CONDGEN_DATA}/reuters/train.jsonl.gz
  dev: ${CONDGEN_DATA}/reuters/dev.jsonl.gz
  test: ${CONDGEN_DATA}/reuters/test.jsonl.gz
encoder: {type: pretrained, model: google-t5/t5-small, prompt: "summarize: ", dropout: 0}
decoder: {type: pretrained, model: google-t5/t5-small, tune_embeddings: true, dropout: 0}
metrics: [rouge1, rouge2, rougeL]
train: {minutes: 20, batch_tokens: 500, label_smoothing: 0.1, validate_every: 10000}   # only the end is validated
search: {no_repeat_ngram: 3, precision: auto}
