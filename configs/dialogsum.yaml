# Summaries of dialogues, on DialogSum (Chen et al., 2021), by fine-tuning Flan-T5.
data:
  source: dialogue
  target: summary
  train: ${CONDGEN_DATA}/dialogsum/dialogsum.train.jsonl.gz
  dev: ${CONDGEN_DATA}/dialogsum/dialogsum.dev.jsonl
  test:
    path: ${CONDGEN_DATA}/dialogsum/dialogsum.test.jsonl
    target: summary1   # the first of three references, as published scores take it
  max_length: 512      # of training pairs; the few longer ones cost the most
encoder: {type: pretrained, model: google/flan-t5-small, prompt: "Summarize the dialogue: ", dropout: 0}
decoder: {type: pretrained, model: google/flan-t5-small, tune_embeddings: true, dropout: 0}   # no pair is seen twice
metrics: [rouge1, rouge2, rougeL]
train: {minutes: 30, batch_tokens: 500, label_smoothing: 0.1, validate_every: 10000}   # only the end is validated
search: {no_repeat_ngram: 6, max_length: 100, precision: auto}
