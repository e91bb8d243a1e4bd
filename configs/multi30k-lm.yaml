# A plain language model of Multi30k's English side. Set `decoder` to compare the classical models with the cells.
data:
  train:
    target: ${CONDGEN_DATA}/multi30k/tok/train.lc.norm.tok.en.gz
  dev:
    target: ${CONDGEN_DATA}/multi30k/tok/val.lc.norm.tok.en.gz
  test:
    target: ${CONDGEN_DATA}/multi30k/tok/test_2016_flickr.lc.norm.tok.en.gz
encoder: none
decoder: lstm
train: {epochs: 2, learning_rate: 0.01, label_smoothing: 0}
