# Texts from sets of DBpedia triples, from scratch: the WebNLG Challenge 2017 (Gardent et al., 2017).
data:
  format: webnlg
  train: ${CONDGEN_DATA}/webnlg/train
  dev: ${CONDGEN_DATA}/webnlg/dev
  test: {path: "${CONDGEN_DATA}/webnlg/test/testdata_with_lex.xml", group_by: domain}   # seen and unseen, apart
encoder: {type: table, layers: 2}
decoder: {type: lstm, hidden: 256, copy: true, tokenizer: {size: 2000}}
metrics: [{type: bleu, lowercase: true}]
train: {epochs: 4}
