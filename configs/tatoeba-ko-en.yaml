# Korean to English on Tatoeba's sentence pairs, as manythings.org/anki exports them.
data:
  path: ${CONDGEN_DATA}/tatoeba/kor.txt
  format: tsv
  header: false
  source: 2                         # the columns are English, Korean and an attribution
  target: 1
  split: {dev: 500, test: 500}      # there are no official splits
# With under 5,000 pairs, most Korean words are seen once. Splitting them at random teaches their parts.
encoder: {type: text, tokenizer: {size: 2200, dropout: 0.1}}
decoder: {type: lstm, hidden: 256}
train: {epochs: 20, learning_rate: 0.01}
