# Headlines from only 500 pairs, by fine-tuning t5-small.
data:
  source: lead
  target: headline
  train:
    path: ${CONDGEN_DATA}/reuters/train.jsonl.gz
    first: 500
  dev: ${CONDGEN_DATA}/reuters/dev.jsonl.gz
  test: ${CONDGEN_DATA}/reuters/test.jsonl.gz
encoder: {type: pretrained, model: google-t5/t5-small, prompt: "summarize: "}
decoder: {type: pretrained, model: google-t5/t5-small}
metrics: [rouge1, rouge2, rougeL]
