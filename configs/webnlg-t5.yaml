# WebNLG with t5-small, which also writes about categories that it was not tuned on.
data:
  format: webnlg
  train: ${CONDGEN_DATA}/webnlg/train
  dev: ${CONDGEN_DATA}/webnlg/dev
  test: {path: "${CONDGEN_DATA}/webnlg/test/testdata_with_lex.xml", group_by: domain}
encoder: {type: pretrained, model: google-t5/t5-small}
decoder: {type: pretrained, model: google-t5/t5-small, tune_embeddings: true}
metrics: [{type: bleu, lowercase: true}]
train: {epochs: 1, validate_every: 5000}
