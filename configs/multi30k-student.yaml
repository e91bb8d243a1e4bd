# A model of the default size for greedy search, taught by that of multi30k-unpaired.yaml. First train that into
# runs/multi30k-unpaired, and export it in int8 to runs/multi30k-teacher, which labels several times as fast.
data:
  train:
    parts:
      - source: ${CONDGEN_DATA}/multi30k/raw/train.de.gz
        target: ${CONDGEN_DATA}/multi30k/raw/train.en.gz
        weight: 2
      - source: ${CONDGEN_DATA}/multi30k/raw/train.de.gz
        targets_from: &teacher ../runs/multi30k-teacher
      - source: ${CONDGEN_DATA}/multi30k/unpaired/train.1.de.gz
        targets_from: *teacher
      - source: ${CONDGEN_DATA}/multi30k/unpaired/train.2.de.gz
        targets_from: *teacher
      - source: ${CONDGEN_DATA}/multi30k/unpaired/train.3.de.gz
        targets_from: *teacher
      - source: ${CONDGEN_DATA}/multi30k/unpaired/train.4.de.gz
        targets_from: *teacher
      - source: ${CONDGEN_DATA}/multi30k/unpaired/train.5.de.gz
        targets_from: *teacher
  dev:
    source: ${CONDGEN_DATA}/multi30k/raw/val.de.gz
    target: ${CONDGEN_DATA}/multi30k/raw/val.en.gz
  test:
    source: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.de.gz
    target: ${CONDGEN_DATA}/multi30k/raw/test_2016_flickr.en.gz
encoder: {type: text, tokenizer: {size: 5000}}
decoder: {type: lstm, hidden: 256, embedding: 192, tokenizer: {size: 3500}}   # the output layer is most of a search
train: {epochs: 2.5, batch_tokens: 2000, dropout: 0.05, validate_every: 5000}
search: {beam: 1}
